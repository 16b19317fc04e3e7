"""A lock that a worker holds for as long as its process exists, and that the others can see."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import IO, Any

from django.core.files import locks
from django.db import Error, connections
from django.db.utils import load_backend

from celery_retrykit.capture import digest


class Session:
    """For a database that has no such lock. Nobody is seen to be connected, so nobody is seen to be gone."""

    def __init__(self, alias: str) -> None:
        self.alias = alias

    def open(self, worker: str) -> None:
        pass

    def close(self) -> None:
        pass

    def open_among(self, workers: Sequence[str]) -> set[str]:
        return set()

    def forget(self, worker: str) -> None:
        """Remove what the session of a worker that has gone has left behind."""


class _OnAServer(Session):
    """The lock is held by a connection of its own, outside any pool. The server drops it with that connection."""

    take: str
    _connection: Any = None

    def open(self, worker: str) -> None:
        self.close()
        settings = deepcopy(connections.settings[self.alias])
        settings["OPTIONS"].pop("pool", None)
        self._connection = load_backend(settings["ENGINE"]).DatabaseWrapper(settings, self.alias)
        self._connection.inc_thread_sharing()
        with self._connection.cursor() as cursor:
            cursor.execute(self.take, [self.lock_of(worker)])

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Error):
                connection.close()

    def lock_of(self, worker: str) -> int | str:
        raise NotImplementedError


class _PostgreSQL(_OnAServer):
    take = "SELECT pg_advisory_lock_shared(%s)"

    def lock_of(self, worker: str) -> int:
        return int(digest("retrykit", worker)[:15], 16)

    def open_among(self, workers: Sequence[str]) -> set[str]:
        with connections[self.alias].cursor() as cursor:
            cursor.execute(
                "SELECT (classid::bigint << 32) | objid::bigint FROM pg_locks WHERE locktype = 'advisory'"
            )
            held = {lock for (lock,) in cursor.fetchall()}
        return {worker for worker in workers if self.lock_of(worker) in held}


class _MySQL(_OnAServer):
    take = "SELECT GET_LOCK(%s, 0)"

    def lock_of(self, worker: str) -> str:
        return f"retrykit:{worker}"

    def open_among(self, workers: Sequence[str]) -> set[str]:
        with connections[self.alias].cursor() as cursor:
            columns = ", ".join(["IS_USED_LOCK(%s)"] * len(workers))
            cursor.execute(f"SELECT {columns}", [self.lock_of(worker) for worker in workers])
            return {worker for worker, holder in zip(workers, cursor.fetchone(), strict=True) if holder}


class _SQLite(Session):
    """Its workers are on one machine, so each locks a file beside the database."""

    _file: IO[bytes] | None = None

    def open(self, worker: str) -> None:
        self.close()
        self._file = self._path_of(worker).open("wb")
        locks.lock(self._file, locks.LOCK_SH)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def open_among(self, workers: Sequence[str]) -> set[str]:
        return {worker for worker in workers if self._is_locked(worker)}

    def forget(self, worker: str) -> None:
        self._path_of(worker).unlink(missing_ok=True)

    def _is_locked(self, worker: str) -> bool:
        with suppress(FileNotFoundError), self._path_of(worker).open("rb") as file:
            return not locks.lock(file, locks.LOCK_EX | locks.LOCK_NB)
        return False

    def _path_of(self, worker: str) -> Path:
        database = str(connections.settings[self.alias]["NAME"]).removeprefix("file:").partition("?")[0]
        return Path(f"{database}-worker-{digest(worker)[:16]}")


def session_for(alias: str) -> Session:
    connection: Any = connections[alias]
    if connection.vendor == "sqlite" and connection.is_in_memory_db():
        return Session(alias)
    kinds = {"postgresql": _PostgreSQL, "mysql": _MySQL, "sqlite": _SQLite}
    return kinds.get(connection.vendor, Session)(alias)
