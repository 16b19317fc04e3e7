"""Django's transactions, for celery_retrykit.sending.transactions. This works without the app in INSTALLED_APPS."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections, transaction

T = TypeVar("T")

_LARGEST_BATCH = 500


class DjangoTransactions:
    def open(self) -> list[str]:
        # A TestCase opens one on each database, and usually runs only the default one's callbacks.
        return [
            each.alias
            for each in connections.all(initialized_only=True)
            if each.in_atomic_block and (each.alias == DEFAULT_DB_ALIAS or _will_commit(each))
        ]

    def is_manual(self, alias: str) -> bool:
        connection = connections[alias]
        return connection.connection is not None and not (connection.autocommit or connection.in_atomic_block)

    def will_commit(self) -> bool:
        return any(map(_will_commit, connections.all(initialized_only=True)))

    def after_commit(self, action: Callable[[], object], aliases: Sequence[str] | None = None) -> None:
        awaited = set(self.open() if aliases is None else aliases)

        def committed(alias: str) -> None:
            awaited.discard(alias)
            if not awaited:
                action()

        if not awaited:
            action()
        for alias in list(awaited):
            transaction.on_commit(partial(committed, alias), using=alias)

    def after_commit_in_batches(
        self, alias: str, group: Hashable, action: Callable[[list[T]], object], item: T
    ) -> None:
        batches = vars(connections[alias]).setdefault("retrykit_batches", weakref.WeakValueDictionary())
        batches.setdefault(group, _Batch(action)).add(item, alias)

    @contextmanager
    def callbacks_called_at_once(self) -> Iterator[None]:
        callbacks: list[Any] = connections[DEFAULT_DB_ALIAS].run_on_commit
        first = len(callbacks)
        yield
        added, callbacks[first:] = callbacks[first:], []
        for _, callback, _ in added:
            callback()

    @contextmanager
    def savepoints(self) -> Iterator[None]:
        has_default = "dummy" not in connections.settings[DEFAULT_DB_ALIAS]["ENGINE"]
        with ExitStack() as stack:
            for alias in dict.fromkeys([DEFAULT_DB_ALIAS, *self.open()] if has_default else self.open()):
                stack.enter_context(transaction.atomic(alias))
            yield

    @contextmanager
    def noting_writes(self) -> Iterator[list[str]]:
        written: list[str] = []

        def note(execute: Callable[..., Any], sql: object, params: Any, many: bool, context: Any) -> Any:
            if str(sql).lstrip()[:6].upper() in ("INSERT", "UPDATE", "DELETE"):
                written.append(context["connection"].alias)
            return execute(sql, params, many, context)

        callbacks = {alias: len(connections[alias].run_on_commit) for alias in self.open()}
        with ExitStack() as stack:
            for alias in callbacks:
                stack.enter_context(connections[alias].execute_wrapper(note))
            yield written
        written += [
            alias for alias, count in callbacks.items() if len(connections[alias].run_on_commit) > count
        ]

    def watch_for_rollback(self) -> Callable[[], bool]:
        commits: list[bool] = []
        transaction.on_commit(callback := partial(commits.append, True))
        waiting = weakref.ref(callback)  # Django lets go of a callback whose savepoint has rolled back
        return lambda: not (commits or waiting())

    def schema(self) -> str | None:
        return getattr(connections[DEFAULT_DB_ALIAS], "schema_name", None)


def _will_commit(connection: Any) -> bool:
    return not all(block._from_testcase for block in connection.atomic_blocks)


class _Batch:
    """Only its commit callbacks refer to it, so it is freed with them when the transaction ends."""

    def __init__(self, action: Callable[[list[Any]], object]) -> None:
        self._action = action
        self._callbacks: list[weakref.ref[partial[None]]] = []
        self._committed: list[Any] = []

    def add(self, item: object, alias: str) -> None:
        callback = partial(self._take, item, len(self._callbacks))
        self._callbacks.append(weakref.ref(callback))
        transaction.on_commit(callback, using=alias)

    def _take(self, item: object, number: int) -> None:
        self._committed.append(item)
        # Django lets go of a callback whose savepoint has rolled back.
        is_last = not any(self._callbacks[later]() for later in range(number + 1, len(self._callbacks)))
        if is_last or len(self._committed) >= _LARGEST_BATCH:
            items, self._committed = self._committed, []
            self._action(items)
