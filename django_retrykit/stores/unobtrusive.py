"""Writing often, without making the project's own transactions or tests fail."""

import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

_PATIENCE, _PAUSE = 0.8, 0.02
#: This process's connections to SQLite, of all threads.
_sqlite_connections: weakref.WeakSet[Any] = weakref.WeakSet()


@receiver(connection_created)
def _note_connection(connection: Any, **_: Any) -> None:
    if connection.vendor == "sqlite":
        _sqlite_connections.add(connection)


@contextmanager
def unobtrusively(alias: str) -> Iterator[None]:
    """For a few writes. On a server they need nothing, unless the caller is in a transaction."""
    connection: Any = connections[alias]
    with ExitStack() as stack:
        # A test's `assertNumQueries` is not to count them.
        stack.callback(setattr, connection, "force_debug_cursor", connection.force_debug_cursor)
        connection.force_debug_cursor = False
        if connection.in_atomic_block:
            stack.enter_context(transaction.atomic(alias))
        elif connection.vendor == "sqlite":
            _begin_alone(connection, stack)
        yield


def _begin_alone(connection: Any, stack: ExitStack) -> None:
    """A transaction on SQLite that has read, and then writes, fails at once if another is waiting to write.

    So this never waits with a lock. It takes the whole database at a moment when nobody else has any of it.
    """
    connection.ensure_connection()
    raw, mode, deadline = connection.connection, connection.transaction_mode, time.monotonic() + _PATIENCE
    (timeout,) = raw.execute("PRAGMA busy_timeout").fetchone()
    raw.execute("PRAGMA busy_timeout = 0")
    connection.transaction_mode = "EXCLUSIVE"
    try:
        while True:
            try:
                # Even a try that fails has a lock for an instant.
                if any(
                    each.alias == connection.alias and each.in_atomic_block
                    for each in list(_sqlite_connections)
                ):
                    raise OperationalError("database is locked by another thread")
                stack.enter_context(transaction.atomic(connection.alias))
                return
            except OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_PAUSE)
    finally:
        connection.transaction_mode = mode
        raw.execute(f"PRAGMA busy_timeout = {int(timeout)}")


def is_forbidden_by_a_test(alias: str) -> bool:
    """In a SimpleTestCase, or in a test that has not asked pytest-django for the database."""
    is_blocked_by_pytest = BaseDatabaseWrapper.ensure_connection.__module__.startswith("pytest_django")
    return is_blocked_by_pytest or type(vars(connections[alias]).get("cursor")).__name__ == "_DatabaseFailure"


def is_in_a_test_case(alias: str) -> bool:
    connection: Any = connections[alias]
    is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
    return (
        is_in_memory
        or any(block._from_testcase for block in connection.atomic_blocks)
        or is_forbidden_by_a_test(alias)
    )
