"""The caller's transactions, on whichever of Django's databases it has any open."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from celery_retrykit.settings import django_settings


def open_transactions() -> list[str]:
    """Their aliases. A TestCase opens one on each database, and only the default one's callbacks are usually run."""
    if django_settings() is None:
        return []
    from django.db import connections

    return [
        connection.alias
        for connection in connections.all(initialized_only=True)
        if connection.in_atomic_block
        and (
            connection.alias == "default"
            or not all(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]
        )
    ]


def is_managed_by_hand(alias: str) -> bool:
    """After `set_autocommit(False)`."""
    from django.db import connections

    connection = connections[alias]
    return connection.connection is not None and not (connection.autocommit or connection.in_atomic_block)


def is_only_a_test() -> bool:
    """Whether no transaction is open but a TestCase's own, which never commits."""
    if not (aliases := open_transactions()):
        return True
    from django.db import connections

    return all(block._from_testcase for alias in aliases for block in connections[alias].atomic_blocks)  # type: ignore[attr-defined]


def after_commit(action: Callable[[], None]) -> None:
    """Run it once every open transaction has committed, and never if one rolls back."""
    if not (awaited := set(open_transactions())):
        action()
        return
    from django.db import transaction

    def committed(alias: str) -> None:
        awaited.discard(alias)
        if not awaited:
            action()

    for alias in awaited:
        transaction.on_commit(partial(committed, alias), using=alias)


@contextmanager
def savepoints() -> Iterator[None]:
    """An error undoes the block's work on the default database, and on each other that is in a transaction."""
    with ExitStack() as stack:
        if settings := django_settings():
            from django.db import transaction

            has_default = "dummy" not in settings.DATABASES.get("default", {}).get("ENGINE", "dummy")
            for alias in dict.fromkeys(["default"] * has_default + open_transactions()):
                stack.enter_context(transaction.atomic(alias))
        yield
