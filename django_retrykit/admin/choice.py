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

from celery_retrykit.operations.requeue.actions import ONE_BY_ONE, whereabouts
from celery_retrykit.policy.decision import Reason
from celery_retrykit.stores.failures import CANCELLED, Status, ends_in_a_cancel
from django_retrykit.admin import pages
from django_retrykit.models import AT_ONCE, FailedJob, FailedJobQuerySet
from django_retrykit.stores.failures import row_of, to_database

_SEEN = re.compile(r"(\d{1,18})\.(\d{1,9})\.([a-z]{1,16})")


class Seen(NamedTuple):
    job: FailedJob
    generation: int
    state: str

    @property
    def is_unchanged(self) -> bool:
        status = Status.DISCARDED if self.state == CANCELLED else self.state
        return (self.job.generation, self.job.status) == (self.generation, status)


class Choice:
    """A selection, or a whole filter."""

    def __init__(self, request: HttpRequest, form: QueryDict, filtered: FailedJobQuerySet, verb: str) -> None:
        self.request, self.form, self.verb = request, form, verb
        self.selected = [pk for pk in form.getlist(ACTION_CHECKBOX_NAME) if re.fullmatch(r"[0-9]{1,18}", pk)]
        self.across = form.get("select_across", "0") not in ("0", "", "False")
        # A selected row may no longer match the filter. It is kept, so that the page can say why.
        self.jobs = (filtered if self.across else FailedJob.objects.filter(pk__in=self.selected)).order_by()

    @cached_property
    def eligible(self) -> FailedJobQuerySet:
        is_one = len(self.selected) == 1 and not self.across
        if self.verb == "discard":
            return self.jobs.filter(status__in=ONE_BY_ONE if is_one else (Status.FAILED, Status.REQUEUED))
        if self.is_again and is_one:
            return self.jobs.filter(status=Status.REQUEUED, send_at=None, running_since=None)
        wanted = Q(status__in=(Status.FAILED, Status.RECOVERED) if is_one else (Status.FAILED,))
        cancelled = Q(status=Status.DISCARDED, reason=Reason.CANCELLED, generation=0)
        # Of a job that has been requeued, only the history says whether it was cancelled or discarded.
        unclear = self.jobs.filter(status=Status.DISCARDED, generation__gt=0).values_list("pk", "history")
        cancelled |= Q(pk__in=[pk for pk, history in unclear.iterator() if ends_in_a_cancel(history)])
        return self.jobs.filter(wanted | cancelled).exclude(reason=Reason.NEVER_RAN)

    @property
    def is_again(self) -> bool:
        """The person wants to send a job that is requeued already, since the broker may have lost it."""
        return bool(self.form.get("again"))

    def others(self) -> Counter[str]:
        """For a selection, say what has become of the rows that cannot be acted on."""
        if self.across:
            never_ran = self.jobs.filter(reason=Reason.NEVER_RAN, status=Status.FAILED)
            first = self.verb == "requeue" and never_ran.defer(None).defer("message").first()
            return Counter({whereabouts(row_of(first)): never_ran.count()} if first else {})
        rest = self.jobs.exclude(pk__in=list(self.eligible.values_list("pk", flat=True)))
        found = Counter(whereabouts(row_of(job)) for job in _whole(rest))
        return found + Counter({whereabouts(None): len(set(self.selected)) - self.jobs.count()})

    @staticmethod
    def snapshot(jobs: FailedJobQuerySet) -> str:
        """The chosen rows, for a field of the confirmation form. It is empty if there are too many to name."""
        found = list(jobs.values_list("pk", "generation", "status")[: AT_ONCE + 1])
        states = {Status.DISCARDED.value: CANCELLED}
        if len(found) > AT_ONCE:
            return ""
        return " ".join(f"{pk}.{gen}.{states.get(status, status)}" for pk, gen, status in found)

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
