"""The database transactions that a job's sender has open. Django supplies them, and other projects have none."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Protocol, TypeVar

from celery_retrykit.settings import django_settings

T = TypeVar("T")


class Transactions(Protocol):
    """Of the calling thread. A database is named by its alias."""

    def open(self) -> list[str]:
        """The databases that are in a transaction whose commit can be awaited."""

    def is_manual(self, alias: str) -> bool:
        """Whether autocommit has been turned off by hand. Nothing tells of such a transaction's commit."""

    def will_commit(self) -> bool:
        """Whether a transaction is open, other than the one that a test case rolls back."""

    def after_commit(self, action: Callable[[], object], aliases: Sequence[str] | None = None) -> None:
        """Call it once these transactions, or else all open ones, have committed, and never if one rolls back."""

    def after_commit_in_batches(
        self, alias: str, group: Hashable, action: Callable[[list[T]], object], item: T
    ) -> None:
        """Once the transaction commits, call `action` with the group's items that were not rolled back."""

    def callbacks_called_at_once(self) -> AbstractContextManager[None]:
        """What the block registers for the default database's commit is called as the block ends instead."""

    def savepoints(self) -> AbstractContextManager[None]:
        """An error undoes the block's work on the default database, and on each other that is in a transaction."""

    def noting_writes(self) -> AbstractContextManager[list[str]]:
        """Gives a list. After the block, it names each database in whose open transaction the block has written."""

    def watch_for_rollback(self) -> Callable[[], bool]:
        """A function that tells whether what is written to the default database now has been rolled back since."""

    def schema(self) -> str | None:
        """The tenant's schema, in a project on django-tenants."""


class _NoTransactions:
    def open(self) -> list[str]:
        return []

    def is_manual(self, alias: str) -> bool:
        return False

    def will_commit(self) -> bool:
        return False

    def after_commit(self, action: Callable[[], object], aliases: Sequence[str] | None = None) -> None:
        action()

    def after_commit_in_batches(
        self, alias: str, group: Hashable, action: Callable[[list[T]], object], item: T
    ) -> None:
        action([item])

    def callbacks_called_at_once(self) -> AbstractContextManager[None]:
        return nullcontext()

    def savepoints(self) -> AbstractContextManager[None]:
        return nullcontext()

    def noting_writes(self) -> AbstractContextManager[list[str]]:
        return nullcontext([])

    def watch_for_rollback(self) -> Callable[[], bool]:
        return lambda: False

    def schema(self) -> str | None:
        return None


def transactions() -> Transactions:
    return _NoTransactions() if django_settings() is None else _of_django()


@cache
def _of_django() -> Transactions:
    """By name, since a Django project has transactions whether or not it has installed retrykit's app."""
    found: Transactions = import_module("django_retrykit.transactions").DjangoTransactions()
    return found
