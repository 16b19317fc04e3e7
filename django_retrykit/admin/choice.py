"""The rows that a person has chosen to act on, and how they stood when the person looked."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Q
from django.http import HttpRequest, QueryDict

from celery_retrykit.operations.requeue import ONE_BY_ONE, whereabouts
from celery_retrykit.policy.decision import Reason
from celery_retrykit.stores.failures import CANCELLED, Status
from django_retrykit.admin import pages
from django_retrykit.models import AT_ONCE, FailedJob, FailedJobQuerySet
from django_retrykit.stores.failures import row_of, to_database

_SEEN = re.compile(r"(\d{1,18})\.(\d{1,9})\.([a-z]{1,16})")


class Seen(NamedTuple):
    job: FailedJob
    generation: int
    state: str


class Choice:
    """A selection, or a whole filter."""

    def __init__(self, request: HttpRequest, form: QueryDict, filtered: FailedJobQuerySet, verb: str) -> None:
        self.request, self.form, self.verb = request, form, verb
        self.selected = [pk for pk in form.getlist(ACTION_CHECKBOX_NAME) if re.fullmatch(r"[0-9]{1,18}", pk)]
        self.across = form.get("select_across", "0") not in ("0", "", "False")
        # A selected row may have left the filter, and the person is to hear why.
        self.jobs = (filtered if self.across else FailedJob.objects.filter(pk__in=self.selected)).order_by()

    @cached_property
    def eligible(self) -> FailedJobQuerySet:
        is_one = len(self.selected) == 1 and not self.across
        if self.verb == "discard":
            return self.jobs.filter(status__in=ONE_BY_ONE if is_one else (Status.FAILED, Status.REQUEUED))
        wanted = Q(status__in=(Status.FAILED, Status.RECOVERED) if is_one else (Status.FAILED,))
        if not self.jobs.filter(wanted).exists():
            # A requeued job that is cancelled keeps its reason.
            discarded = self.jobs.filter(
                Q(reason=Reason.CANCELLED) | Q(generation__gt=0), status=Status.DISCARDED
            )
            wanted = Q(pk__in=[job.pk for job in _whole(discarded) if row_of(job).state == CANCELLED])
        return self.jobs.filter(wanted)

    def others(self) -> Counter[str]:
        """Of a selection: what has become of the rows that cannot be acted on."""
        if self.across:
            return Counter()
        rest = self.jobs.exclude(pk__in=list(self.eligible.values_list("pk", flat=True)))
        found = Counter(whereabouts(row_of(job)) for job in _whole(rest))
        return found + Counter({whereabouts(None): len(set(self.selected)) - self.jobs.count()})

    @staticmethod
    def snapshot(jobs: FailedJobQuerySet) -> str:
        """For the confirmation's form. Empty if there are too many to name."""
        found = list(jobs.values_list("pk", "generation", "status")[: AT_ONCE + 1])
        states = {Status.DISCARDED.value: CANCELLED}
        return " ".join(f"{pk}.{gen}.{states.get(status, status)}" for pk, gen, status in found) * (
            len(found) <= AT_ONCE
        )

    @cached_property
    def named(self) -> dict[int, tuple[int, str]]:
        """The generation and the state of each row that the confirmation showed."""
        return {
            int(pk): (int(gen), state)
            for pk, gen, state in _SEEN.findall(self.form.get("seen", ""))[:AT_ONCE]
        }

    @cached_property
    def confirmed(self) -> FailedJobQuerySet:
        """The rows that the person has said yes to. Some may have changed since."""
        if self.named:
            return FailedJob.objects.filter(pk__in=self.named).order_by()
        if (as_of := pages.as_of(self.request)) is None:
            return self.eligible.exclude(status=Status.REQUEUED) if self.across else self.eligible
        return self.eligible.filter(changed_at__lte=to_database(datetime.fromtimestamp(as_of, UTC)))

    def each_confirmed(self) -> Iterator[Seen]:
        for job in self.confirmed.with_status(list(Status)):
            state = CANCELLED if job.status == Status.DISCARDED else job.status
            yield Seen(job, *self.named.get(job.pk, (job.generation, state)))


def _whole(jobs: FailedJobQuerySet) -> FailedJobQuerySet:
    return jobs.defer(None).defer("message")[:AT_ONCE]
