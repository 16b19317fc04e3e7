"""Parked jobs as tables. A lease is a conditional UPDATE, which every database makes atomic."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import Any
from uuid import uuid4

from django.db import connections, transaction
from django.db.models import Count, Min, Q, QuerySet
from django.db.models.functions import Length

from celery_retrykit.capture import digest
from celery_retrykit.stores.index import DIGITS, About
from celery_retrykit.stores.parking import FOR_GOOD, LEASE_BYTES, Parked
from celery_retrykit.stores.scope import PAUSED_LANES, Scope
from django_retrykit.models import ParkedJob, ParkedTerm
from django_retrykit.models.jobs import starting_with
from django_retrykit.stores.failures import starts_with
from django_retrykit.stores.terms import sweep

_LABELS = ("key", "token", "task_id", "task_name", "why", "due", "unsent_since", "since", "environment")
_PAGE = 500
#: A look for due jobs also sees those of so many more seconds, for which the dispatcher then wakes in time.
_AHEAD = 1.0


def _number(job: Parked) -> int:
    """Differs each time that a key is parked, so the terms of one wait are never taken for those of the next."""
    return int(digest(job.key, job.token)[:DIGITS], 16)


class DatabaseParking:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.scope = alias, scope
        self._next_at = math.inf

    def _job(self, labels: Any) -> Parked:
        about = About.load(labels.get("about"), self.scope.keyring)
        return Parked(**labels | {"about": about, "environment": labels["environment"] or ""})

    def _indexed(self, job: Parked) -> dict[str, Any]:
        return {
            "about": job.about and job.about.dump(self.scope.keyring),
            "number": job.about and _number(job),
        }

    @property
    def _jobs(self) -> QuerySet[ParkedJob]:
        return ParkedJob.objects.using(self.alias)

    @property
    def _terms(self) -> QuerySet[ParkedTerm]:
        return ParkedTerm.objects.using(self.alias)

    def ping(self) -> None:
        self._jobs.filter(key="").update(lease="")

    def park(self, job: Parked, wait: float) -> None:
        if job.about is None:
            return self._put(job, wait)
        with transaction.atomic(self.alias):
            self._put(job, wait)
            self._add_terms(job)
        return None

    def _put(self, job: Parked, wait: float) -> None:
        values: dict[str, Any] = {name: getattr(job, name) for name in (*_LABELS[1:], "lane", "message")}
        values |= {"due": time.time() + wait, "lease": "", "environment": self.scope.environment or None}
        values |= self._indexed(job)
        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._jobs.bulk_create(
            [ParkedJob(key=job.key, **values)],
            update_conflicts=True,
            update_fields=list(values),
            unique_fields=["key"] if names_its_key else None,
        )

    def _add_terms(self, job: Parked) -> None:
        number, digits = _number(job), {term[:DIGITS] for term in job.about.terms} if job.about else set()
        self._terms.bulk_create(ParkedTerm(job=number, digits=int(each, 16)) for each in digits)

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        own, now = self._jobs.filter(Q(environment=None) | Q(environment=self.scope.environment)), time.time()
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

    def paused(self, count: bool = True) -> dict[str, int]:
        jobs = self._for_good().filter(lane__gte=PAUSED_LANES)
        if count:
            return dict(jobs.values_list("lane").annotate(jobs=Count("*")))
        found, lanes = dict[str, int](), jobs.order_by("lane").values_list("lane", flat=True)
        while lane := lanes.filter(lane__gt=max(found, default="")).first():
            found[lane] = 1
        return found

    def first_paused(self, lane: str, limit: int) -> list[str]:
        return list(self._for_good().filter(lane=lane).order_by("due").values_list("key", flat=True)[:limit])

    def _for_good(self) -> QuerySet[ParkedJob]:
        return self._jobs.filter(due__gt=time.time() + FOR_GOOD / 2)

    def claim(self, key: str, seconds: float) -> Parked | None:
        if (due := self._jobs.filter(key=key).values_list("due", flat=True).first()) is None:
            return None
        return next((replace(job, due=due) for job in self._take(self._unleased(), [key], seconds)), None)

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        self._current(jobs).update(due=time.time() + wait, lease="")

    def remove(self, jobs: Sequence[Parked]) -> None:
        self._current(jobs).delete()
        self._terms.filter(job__in=[_number(job) for job in jobs]).delete()

    def keys(self, prefix: str) -> list[str]:
        return list(self._jobs.filter(starts_with(self.alias, "key", prefix)).values_list("key", flat=True))

    def waiting(self) -> Iterator[Parked]:
        jobs = rest = self._unleased().order_by("due", "key").values(*_LABELS, "about")
        while page := list(rest[:_PAGE]):
            yield from map(self._job, page)
            last = page[-1]
            rest = jobs.filter(due__gte=last["due"]).exclude(due=last["due"], key__lte=last["key"])

    def count(self) -> int:
        return self._jobs.count()

    def peek(self, key: str) -> Parked | None:
        found = self._unleased().filter(key=key).values(*_LABELS, "about", "message").first()
        return self._job({**found, "message": bytes(found["message"])}) if found else None

    def look_up(self, keys: Sequence[str]) -> list[Parked]:
        return list(map(self._job, self._unleased().filter(key__in=keys).values(*_LABELS, "about")))

    def with_term(self, digits: str) -> Iterator[list[Parked]]:
        terms = (
            self._terms.filter(starting_with(digits)).order_by("digits", "job").values_list("digits", "job")
        )
        spellings = terms
        while first := spellings.first():
            alike, last = terms.filter(digits=first[0]), -1
            while numbers := [number for _, number in alike.filter(job__gt=last)[:_PAGE]]:
                yield list(
                    map(self._job, self._unleased().filter(number__in=numbers).values(*_LABELS, "about"))
                )
                last = numbers[-1]
            spellings = terms.filter(digits__gt=first[0])

    def count_with_term(self, digits: str, most: int) -> int:
        return self._terms.filter(starting_with(digits)).values("job")[:most].count()

    def rewrite(self, job: Parked) -> None:
        with transaction.atomic(self.alias):
            if self._current([job]).update(
                **self._indexed(job), **{"message": job.message} if job.message else {}
            ):
                self._terms.filter(job=_number(job)).delete()
                self._add_terms(job)

    def unindexed(self, settled_for: float = 3.0) -> Iterator[list[str]]:
        # Not those that pass through the outbox, whose senders may have them locked.
        settled = Q(since=None) | Q(since__lt=time.time() - settled_for)
        keys, last = self._jobs.filter(settled, number=None).order_by("key").values_list("key", flat=True), ""
        while page := list(keys.filter(key__gt=last)[:_PAGE]):
            yield page
            last = page[-1]

    def sweep_index(self) -> Iterator[int]:
        yield from sweep(self._terms, self._jobs, "number")

    def hand_over(self, jobs: Sequence[Parked], publish: Callable[[], int]) -> None:
        # The removal comes first, and its locks keep dispatchers away. It is committed once the broker has the jobs.
        with transaction.atomic(self.alias):
            sent = publish() if self.withdraw(jobs) == len(jobs) else 0
            transaction.set_rollback(sent < len(jobs), self.alias)
        if 0 < sent < len(jobs):
            self.remove(jobs[:sent])

    def withdraw(self, jobs: Sequence[Parked]) -> int:
        """Remove those that no dispatcher has leased, and say how many that is."""
        return self._current(jobs).filter(lease="").delete()[0]

    def unsent(self) -> tuple[int, float | None]:
        found = self._jobs.filter(unsent_since__lte=time.time()).aggregate(
            count=Count("unsent_since"), oldest=Min("unsent_since")
        )
        return found["count"], found["oldest"]

    def _unleased(self) -> QuerySet[ParkedJob]:
        return self._jobs.filter(Q(lease="") | Q(due__lte=time.time()))

    def _current(self, jobs: Sequence[Parked]) -> QuerySet[ParkedJob]:
        return self._jobs.filter(key__in=[job.key for job in jobs], token__in=[job.token for job in jobs])

    def _take(self, free: QuerySet[ParkedJob], keys: list[str], seconds: float) -> list[Parked]:
        lease = uuid4().hex
        wanted = free.filter(key__in=keys)
        with transaction.atomic(self.alias):
            if connections[self.alias].features.has_select_for_update_skip_locked:
                # A sender has locked those that it is publishing or replacing, perhaps for its whole transaction.
                unlocked = wanted.select_for_update(skip_locked=True).values_list("key", flat=True)
                wanted = free.filter(key__in=list(unlocked))
            if not wanted.update(lease=lease, due=time.time() + seconds):
                return []
        taken = {
            job["key"]: job
            for job in self._jobs.filter(key__in=keys, lease=lease).values(*_LABELS, "message")
        }
        return [
            self._job({**taken[key], "message": bytes(taken[key]["message"])}) for key in keys if key in taken
        ]
