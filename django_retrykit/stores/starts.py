"""Start marks and the list of live workers, as tables."""

import time
from collections.abc import Sequence
from typing import Any

from django.db import IntegrityError
from django.db.models import F, QuerySet, Value

from celery_retrykit.stores.starts import KEEP_IF_UNSURE, MarkState, StartMark
from django_retrykit.models import LiveWorker, Start
from django_retrykit.stores.sessions import session_for


class DatabaseStarts:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _marks(self) -> QuerySet[Start]:
        return Start.objects.using(self.alias)

    def ping(self) -> None:
        self._marks.filter(key="").update(token="")

    def begin(self, mark: StartMark) -> bool:
        fields = {"worker": mark.worker, "token": mark.token, "message": mark.message}
        try:
            self._marks.create(key=mark.key, state=MarkState.RUNNING, **fields)
        except IntegrityError:
            return self._marks.filter(key=mark.key, worker=mark.worker, token=mark.token).exists()
        return True

    def has(self, key: str) -> bool:
        return self._marks.filter(key=key).exists()

    def end(self, key: str, worker: str) -> None:
        self._end([key], KEEP_IF_UNSURE)

    def close(self, keys: Sequence[str], worker: str, keep_for: float) -> set[str]:
        marks = self._marks.filter(key__in=keys)
        if keep_for:
            self._end(keys, keep_for)
        elif marks.exclude(state=MarkState.CRASHED).delete()[0] == len(keys):
            return set()
        return set(marks.filter(state=MarkState.CRASHED).values_list("key", flat=True))

    def crash(self, mark: StartMark) -> bool:
        own = self._marks.filter(key=mark.key).exclude(state=MarkState.ENDED)
        return bool(own.update(**_without_message(MarkState.CRASHED, KEEP_IF_UNSURE)))

    def running(self, worker: str, limit: int) -> list[StartMark]:
        found = self._marks.filter(worker=worker).values_list("key", "token", "message")[:limit]
        return [StartMark(key, worker, token, bytes(message)) for key, token, message in found]

    def expired(self) -> QuerySet[Start]:
        return self._marks.filter(expires__lte=time.time())

    def _end(self, keys: Sequence[str], keep_for: float) -> None:
        fields = _without_message(MarkState.ENDED, keep_for)
        if self._marks.filter(key__in=keys).exclude(state=MarkState.CRASHED).update(**fields) < len(keys):
            self._marks.bulk_create([Start(key=key, **fields) for key in keys], ignore_conflicts=True)


def _without_message(state: MarkState, keep_for: float) -> dict[str, Any]:
    return {"state": state, "worker": None, "message": b"", "expires": time.time() + keep_for}


class DatabaseWorkers:
    def __init__(self, alias: str) -> None:
        self.alias, self._session = alias, session_for(alias)

    @property
    def _workers(self) -> QuerySet[LiveWorker]:
        return LiveWorker.objects.using(self.alias)

    def ping(self) -> None:
        self._workers.filter(name="").update(beats=0)

    def beat_without_looking(self, worker: str) -> None:
        if not self._workers.filter(name=worker).update(beats=F("beats") + 1):
            self._workers.bulk_create([LiveWorker(name=worker, beats=1)], ignore_conflicts=True)

    def beat(self, worker: str) -> dict[str, int]:
        self.beat_without_looking(worker)
        with_marks = (
            Start.objects.using(self.alias).filter(worker__isnull=False).values_list("worker", Value(0))
        )
        # Sorted, a worker's own count comes after the zero, and replaces it.
        return dict(sorted(self._workers.values_list("name", "beats").union(with_marks)))

    def connect(self, worker: str) -> None:
        self._session.open(worker)

    def connected(self, workers: Sequence[str]) -> set[str]:
        return self._session.open_among(workers)

    def forget(self, worker: str) -> None:
        self._workers.filter(name=worker).delete()
        self._session.forget(worker)
