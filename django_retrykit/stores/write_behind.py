"""Rows that a large transaction writes one after another share a statement.

They are written before the connection's next statement of any other kind, and before its commit. So the transaction's
queries see them, and a rollback to any savepoint undoes them, just as if each had been written at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import Error, transaction

#: A transaction with this many commit callbacks is large. The connection of a smaller one is left as it is.
LARGE = 50
MOST_ROWS = 200


@dataclass(slots=True)
class _Write:
    row: object
    otherwise: Callable[[], object]
    is_written: bool = False


def is_large(connection: Any) -> bool:
    """Only a transaction that `atomic` can still commit counts."""
    return (
        len(connection.run_on_commit) >= LARGE
        and connection.in_atomic_block
        and connection.commit_on_exit
        and not connection.needs_rollback
    )


class WriteBehind:
    """It stays on its connection for good. `write_all` says whether it has written the rows."""

    def __init__(self, connection: Any, write_all: Callable[[list[Any]], bool]) -> None:
        self.connection, self.write_all = connection, write_all
        self._pending: list[_Write] = []
        #: Those of the transaction that the pending rows belong to. Django makes a new list when one rolls back.
        self._callbacks: list[Any] | None = None
        connection.execute_wrappers.insert(0, self._execute)  # others are taken off the end
        connection.commit = partial(self._commit, connection.commit)  # Django has no hook before a commit

    def add(self, row: object, otherwise: Callable[[], object]) -> None:
        """`otherwise` is called after the commit, if the row could not be written."""
        self._forget_rolled_back()
        self._pending.append(write := _Write(row, otherwise))
        transaction.on_commit(partial(self._after_commit, write), using=self.connection.alias)
        if len(self._pending) >= MOST_ROWS:
            self._write()

    def _forget_rolled_back(self) -> None:
        if self._callbacks is not self.connection.run_on_commit:
            self._pending, self._callbacks = [], self.connection.run_on_commit

    def _write(self) -> None:
        self._forget_rolled_back()
        writes, self._pending, self._callbacks = self._pending, [], None
        if writes and self.write_all([write.row for write in writes]):
            for write in writes:
                write.is_written = True

    def _execute(self, execute: Callable[..., Any], *statement: Any) -> Any:
        if self._pending:
            self._write()
        return execute(*statement)

    def _commit(self, commit: Callable[[], None]) -> None:
        if self._pending and not self.connection.in_atomic_block:  # inside one, Django refuses the commit
            try:
                self._write_as_if_in_the_block()
            except (
                BaseException
            ):  # `atomic` rolls back only after a database's error, and not at a time limit
                self._roll_back()
                raise
        commit()

    def _write_as_if_in_the_block(self) -> None:
        self.connection.in_atomic_block = True
        try:
            self._write()
        finally:
            self.connection.in_atomic_block = False

    def _roll_back(self) -> None:
        try:
            self.connection.rollback()
        except Error:
            self.connection.close()

    def _after_commit(self, write: _Write) -> None:
        self._write()  # a test can call this before any commit
        if not write.is_written:
            write.otherwise()
