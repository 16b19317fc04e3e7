"""Writing often, without making the project's own transactions or tests fail.

On SQLite, a transaction that has read and then writes fails at once if another is waiting to write. So retrykit does
not wait with a lock. It takes the whole database at a moment when nobody else has any of it.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from django.db import OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

_PATIENCE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.8, 0.002, 0.02
#: This process's connections to SQLite, of all threads.
_sqlite_connections: weakref.WeakSet[Any] = weakref.WeakSet()


@receiver(connection_created)
def _note_connection(connection: Any, **_: Any) -> None:
    if connection.vendor == "sqlite" and connection not in _sqlite_connections:
        _sqlite_connections.add(connection)
        if threading.current_thread().name.startswith("retrykit: "):
            connection.execute_wrappers.insert(0, _let_others_finish)


def _let_others_finish(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
    """Wraps the statements of retrykit's threads. A write that finds no free moment waits as any other would."""
    connection = context["connection"]
    if sql.startswith(("BEGIN", "INSERT", "UPDATE", "DELETE")) and _may_wait(connection.connection):
        with suppress(OperationalError):
            _try_until_free(connection, lambda: execute("BEGIN EXCLUSIVE", None, False, context))
            if sql.startswith("BEGIN"):
                return None
            # The statement commits by itself, and only once its caller has fetched what it returns.
            connection.connection.commit()
    return execute(sql, params, many, context)


def _may_wait(raw: Any) -> bool:
    return not raw.in_transaction and _busy_timeout(raw) > 0


def _busy_timeout(raw: Any) -> int:
    return int(raw.execute("PRAGMA busy_timeout").fetchone()[0])


@contextmanager
def unobtrusively(alias: str) -> Iterator[None]:
    """For a few writes, which on SQLite fail rather than wait with a lock."""
    connection: Any = connections[alias]
    with ExitStack() as stack:
        # A test's `assertNumQueries` is not to count them.
        stack.callback(setattr, connection, "force_debug_cursor", connection.force_debug_cursor)
        connection.force_debug_cursor = False
        if connection.in_atomic_block:
            stack.enter_context(transaction.atomic(alias))
        elif connection.vendor == "sqlite":
            connection.ensure_connection()
            _try_until_free(connection, lambda: _begin_alone(connection, stack))
        yield


def _begin_alone(connection: Any, stack: ExitStack) -> None:
    # Even a try that fails has a lock for an instant.
    if any(each.alias == connection.alias and each.in_atomic_block for each in list(_sqlite_connections)):
        raise OperationalError("database is locked by another thread")
    mode, connection.transaction_mode = connection.transaction_mode, "EXCLUSIVE"
    try:
        stack.enter_context(transaction.atomic(connection.alias))
    finally:
        connection.transaction_mode = mode


def _try_until_free(connection: Any, lock: Callable[[], object]) -> None:
    raw, deadline, pause = connection.connection, time.monotonic() + _PATIENCE, _SHORTEST_PAUSE
    timeout = _busy_timeout(raw)
    raw.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            try:
                lock()
                return
            except OperationalError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    finally:
        raw.execute(f"PRAGMA busy_timeout = {timeout}")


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
