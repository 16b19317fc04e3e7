"""Parking jobs in the database, and taking them out again. A lease is a conditional UPDATE, which is atomic."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any
from uuid import uuid4

from django.db import connections, transaction
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Length

from celery_retrykit.stores.parking import LEASE_BYTES, PARKED_FORMAT, Parked
from celery_retrykit.stores.waits import PAUSE_IN_FORMAT_1, WaitKind
from django_retrykit.models import ParkedJob
from django_retrykit.stores.failures import starts_with
from django_retrykit.stores.parked_search import (
    COLUMNS,
    NEVER,
    PAGE,
    PLAIN_COLUMNS,
    DatabaseParkedSearch,
    number_of,
)

#: A look for due jobs also sees those of so many more seconds, for which the dispatcher then wakes in time.
_AHEAD = 1.0


def _due_in(wait: float) -> float:
    return min(time.time() + wait, NEVER)


class DatabaseParking(DatabaseParkedSearch):
    _next_at = math.inf
    _held_before = 0.0

    def ping(self) -> None:
        self._jobs.filter(key="").update(lease="")

    def park(self, job: Parked, wait: float) -> None:
        if job.about is None:
            return self._put(job, wait)
        with transaction.atomic(self.alias):
            self._put(job, wait)
            self._add_terms(job)
        return None

    def park_all(self, jobs: Sequence[Parked]) -> None:
        for job in jobs:
            self.park(job, job.seconds_left)

    def _put(self, job: Parked, wait: float) -> None:
        values: dict[str, Any] = {
            name: getattr(job, name) for name in (*PLAIN_COLUMNS[1:], "why", "lane", "message")
        }
        values |= self._index_columns(job) | {
            "format_version": PARKED_FORMAT,
            "kind": job.kind.value,
            "due": _due_in(wait),
            "holder": (job.held_by and job.held_by.id) or None,
            "place": job.held_by and job.held_by.place,
            "lease": "",
            "environment": self.scope.environment or None,
        }
        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._jobs.bulk_create(
            [ParkedJob(key=job.key, **values)],
            update_conflicts=True,
            update_fields=list(values),
            unique_fields=["key"] if names_its_key else None,
        )

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        own, now = (
            self._own.filter(Q(since__gte=self._held_before) if self._held_before else Q()),
            time.time(),
        )
        soon = list(own.filter(due__lte=now + _AHEAD).order_by("due").values_list("key", "due")[:limit])
        due, keys = own.filter(due__lte=now), [key for key, at in soon if at <= now]
        self._next_at = next((at for _, at in soon if at > now), math.inf)
        if len(keys) == limit:  # a backlog, behind which the other lanes must not wait
            heads = self._heads_of_lanes(limit)
            ours = set(due.filter(key__in=heads[: 5 * limit]).values_list("key", flat=True))
            keys = list(dict.fromkeys([*(key for key in heads if key in ours), *keys]))[:limit]
        if not keys:
            return []
        sizes = dict(self._jobs.filter(key__in=keys).values_list("key", Length("message")))
        totals = accumulate(sizes.get(key, 0) for key in keys)
        return self._take(due, keys[: max(sum(total <= most_bytes for total in totals), 1)], seconds)

    def hold_back(self, before: float) -> None:
        self._held_before = before

    def count_older(self, before: float) -> int:
        return self._older(before).count()

    def lease_older(self, before: float, limit: int, seconds: float) -> list[Parked]:
        free = self._older(before).filter(Q(lease="") | Q(due__lte=time.time()))
        return self._take(free, list(free.values_list("key", flat=True)[:limit]), seconds)

    @property
    def _own(self) -> QuerySet[ParkedJob]:
        return self._jobs.filter(Q(environment=None) | Q(environment=self.scope.environment))

    def _older(self, before: float) -> QuerySet[ParkedJob]:
        return self._own.filter(Q(since=None) | Q(since__lt=before))

    def _heads_of_lanes(self, limit: int) -> list[str]:
        """The first due jobs of each lane, the lanes taking turns. The index leads from one lane to the next."""
        lanes, last, now = [], "", time.time()
        ordered = self._jobs.order_by("lane", "due").values_list("lane", "due", "key")
        while page := list(ordered.filter(lane__gt=last)[:limit]):
            last = page[0][0]
            lanes.append([key for lane, due, key in page if lane == last and due <= now])
        random.shuffle(lanes)
        return [key for turn in zip_longest(*lanes) for key in turn if key]

    def rest(self, poll: float) -> float:
        return min(max(self._next_at - time.time(), 0.001), poll)

    def claim(self, key: str, seconds: float) -> Parked | None:
        if (due := self._jobs.filter(key=key).values_list("due", flat=True).first()) is None:
            return None
        return next(iter(self._take(self._unleased(), [key], seconds, due=due)), None)

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        self._current(jobs).update(due=_due_in(wait), lease="")

    def remove(self, jobs: Sequence[Parked]) -> None:
        self._current(jobs).delete()
        self._terms.filter(job__in=[number_of(job) for job in jobs]).delete()

    def holders(self, prefix: str) -> list[str]:
        found, holders = list[str](), self._jobs.order_by("holder").values_list("holder", flat=True)
        while holder := holders.filter(holder__gt=found[-1] if found else "").first():
            found.append(holder)
        return [holder for holder in found if holder.startswith(prefix)]

    def first_held(self, holder: str, limit: int) -> dict[str, float]:
        held = self._jobs.filter(holder=holder).order_by("place").values_list("key", "place")
        return {key: place or 0 for key, place in held[:limit]}

    def wake(self, waits: Mapping[str, float]) -> None:
        dues = {key: _due_in(wait) for key, wait in waits.items()}
        for key, due in dues.items():
            self._unleased().filter(key=key, holder__isnull=False).update(holder=None, due=due, lease="")

    def wake_those_held(self, holder: str, prefix: str) -> bool:
        """As `wake`, for the jobs of this holder whose keys start so. False if there is none."""
        held = self._unleased().filter(starts_with(self.alias, "key", prefix), holder=holder)
        return bool(held.update(holder=None, due=time.time(), lease=""))

    def convert_format_1(self, pause_holder: Callable[[str, str], str]) -> bool:
        """Only the paused jobs need it."""
        far_off = self._jobs.filter(due__gt=time.time() + PAUSE_IN_FORMAT_1 / 2)
        paused = far_off.filter(kind=None, why__startswith="pause ")
        if (first := paused.values("lane", "environment").first()) is None:
            return False
        paused.filter(key__in=list(paused.filter(**first).values_list("key", flat=True)[:PAGE])).update(
            format_version=PARKED_FORMAT,
            kind=WaitKind.PAUSE.value,
            holder=pause_holder(first["lane"] or "", first["environment"] or ""),
            place=F("due") - PAUSE_IN_FORMAT_1,  # before `due`, since MySQL assigns in order
            due=NEVER,
        )
        return True

    def withdraw(self, jobs: Sequence[Parked]) -> int:
        """Remove those that no dispatcher has leased, and say how many that is."""
        return self._current(jobs).filter(lease="").delete()[0]

    def _take(
        self, free: QuerySet[ParkedJob], keys: list[str], seconds: float, **known: float
    ) -> list[Parked]:
        """`known` has what the lease overwrites."""
        lease = uuid4().hex
        wanted = free.filter(key__in=keys)
        with transaction.atomic(self.alias):
            if connections[self.alias].features.has_select_for_update_skip_locked:
                # A sender has locked those that it is publishing or replacing, perhaps for its whole transaction.
                unlocked = wanted.select_for_update(skip_locked=True).values_list("key", flat=True)
                wanted = free.filter(key__in=list(unlocked))
            if not wanted.update(lease=lease, due=time.time() + seconds):
                return []
        rows = self._jobs.filter(key__in=keys, lease=lease).values(*COLUMNS, "message")
        taken = {row["key"]: self._job({**row, **known}) for row in rows}
        return [taken[key] for key in keys if key in taken]
