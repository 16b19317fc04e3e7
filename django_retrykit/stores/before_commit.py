"""Writes that wait until just before their transaction commits, so that many take one statement.

Django has no hook for that moment, so the `commit` of a connection that needs one is wrapped. Each write is also one of
the transaction's commit callbacks, and Django drops those of a savepoint that rolls back.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import transaction

#: A transaction with this many commit callbacks is large. Past 64 savepoints in one, all of PostgreSQL gets slower.
LARGE = 50


@dataclass(slots=True)
class Write:
    #: It gets the items of all the writes that share it, and says whether it has written them.
    write_all: Callable[[list[Any]], bool]
    item: object
    #: Called after the commit, if the item has not been written.
    otherwise: Callable[[], object]
    is_written: bool = False

    def __call__(self) -> None:
        if not self.is_written:
            self.otherwise()


def is_large(connection: Any) -> bool:
    """Only a transaction that `atomic` will commit counts, and so not one that is managed by hand, or a TestCase's."""
    return (
        len(connection.run_on_commit) >= LARGE
        and connection.in_atomic_block
        and connection.commit_on_exit
        and not any(block._from_testcase for block in connection.atomic_blocks)
    )


def add(connection: Any, write: Write) -> None:
    if not hasattr(connection, "retrykit_writes_before_commit"):
        connection.retrykit_writes_before_commit = True
        connection.commit = partial(_commit, connection, connection.commit)
    transaction.on_commit(write, using=connection.alias)


def _commit(connection: Any, commit: Callable[[], None]) -> None:
    if not connection.in_atomic_block:  # or else Django refuses the commit
        connection.in_atomic_block = True  # `atomic` has just turned it off, and the writes need savepoints
        try:
            _write_all(connection)
        finally:
            connection.in_atomic_block = False
    commit()


def _write_all(connection: Any) -> None:
    groups: defaultdict[Callable[[list[Any]], bool], list[Write]] = defaultdict(list)
    for _, callback, _ in connection.run_on_commit:
        if isinstance(callback, Write):
            groups[callback.write_all].append(callback)
    for write_all, writes in groups.items():
        is_written = write_all([write.item for write in writes])
        for write in writes:
            write.is_written = is_written
