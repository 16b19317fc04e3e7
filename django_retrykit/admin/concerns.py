"""What the overview opens with: all that is wrong, worst first, each with its next action."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from django.contrib.admin import AdminSite
from django.db.models import Count
from django.utils.http import urlencode

from celery_retrykit.alerts.silence import standing_by_kind
from celery_retrykit.jobs import untracked
from celery_retrykit.operations import readiness
from celery_retrykit.operations.backlog import LATE, Backlog
from celery_retrykit.operations.data_losses import describe_loss, recent_losses
from celery_retrykit.operations.fleet import Fleet
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.durations import in_words
from celery_retrykit.stores.batches import Batch
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import count_of
from django_retrykit.admin import pages
from django_retrykit.models import FailedJob

_MOST_QUEUES, _MOST_BATCHES = 10, 5
#: Where the next action for each kind of alert is. An unread queue is shown before it is an alert.
_PAGES_OF_ALERTS = {"stalled": "queues", "stuck": "workers", "overrun": "workers", "missed": "jobs"}


class Concern(NamedTuple):
    text: str
    #: With no action, the text says what to do.
    action: str = ""
    address: str = ""


@dataclass
class Concerns:
    site: AdminSite
    #: What keeps any job from running, and the servers that cannot be reached.
    troubles: list[str]
    is_held_back: bool = False
    backlog: Backlog | None = None
    failed: int = 0
    incidents: int = 0
    #: The queues of the largest incidents.
    queues: Collection[str] = ()
    open_breakers: int = 0
    batches: Sequence[Batch] = field(default_factory=list)

    def worst_first(self) -> list[Concern]:
        silent = list[Concern]()
        with pages.reaching("all that the alerts are about", [] if self.troubles else self.troubles):
            silent += islice(self._stranded(), _MOST_QUEUES)
            silent += self._alerts()
        troubles = readiness.one_for_each_server(pages.runtime_with_tasks(), self.troubles)
        return [*map(Concern, troubles), *self._at_risk(), *silent, *self._failures()]

    def _to(self, page: str, **query: str) -> str:
        return f"{pages.address(self.site, page)}?{urlencode(query)}".rstrip("?")

    def _at_risk(self) -> Iterator[Concern]:
        runtime = pages.runtime_with_tasks()
        if self.is_held_back:
            yield Concern(
                "Jobs are held back, and none of them runs until you decide.", "Decide", "#rk-held-back"
            )
        for loss in recent_losses(runtime)[-1:]:
            has_rows = FailedJob.objects.filter(reason=Reason.LOST, status=Status.FAILED).exists()
            action = "See the lost jobs" if has_rows else ""
            yield Concern(describe_loss(runtime, loss), action, self._to("changelist", reason=Reason.LOST))
        if self.backlog and self.backlog.lateness > LATE and not self.troubles:
            text = f"Waiting jobs are up to {in_words(self.backlog.lateness)} overdue."
            yield Concern(text, "See the workers", self._to("workers"))
        if runtime.tracks_jobs:
            with unless_down("Cannot ask whether jobs went untracked"):
                if trouble := untracked.trouble(runtime) or untracked.past_trouble(runtime):
                    yield Concern(trouble)

    def _stranded(self) -> Iterator[Concern]:
        """The jobs in queues that nobody reads. With no worker at all, a trouble says so already."""
        runtime = pages.runtime_with_tasks()
        if not (read := readiness.queues_being_read(runtime)) or (fleet := Fleet(runtime)).broker_trouble:
            return
        out = FailedJob.objects.of_this_environment().filter(status=Status.REQUEUED, send_at=None).order_by()
        jobs = dict(out.exclude(queue__in=read).values_list("queue").annotate(jobs=Count("*"))[:_MOST_QUEUES])
        for queue in fleet.unread_queues(also=[*jobs, *self.queues]):
            if queue.other_readers:
                continue
            nobody = "No worker with retrykit" if queue.other_readers is None else "No worker"
            if (count := queue.length or jobs.get(queue.name)) or queue.has_jobs:
                stuck = count_of(count) if count else "jobs"
                text = f"{nobody} reads the queue {queue.name!r}, which has {stuck}."
                yield Concern(text, "Move them", self._to("move", queue=queue.name))
            elif queue.name in self.queues:
                text = f"{nobody} reads the queue {queue.name!r}, to which failed jobs would be requeued."
                yield Concern(text, "See the queues", self._to("queues"))

    def _alerts(self) -> Iterator[Concern]:
        for kind, text in standing_by_kind(pages.runtime_with_tasks()):
            if page := _PAGES_OF_ALERTS.get(kind):
                yield Concern(text, f"See the {page}", self._to(page))

    def _failures(self) -> Iterator[Concern]:
        if self.failed:
            verb = "has" if self.failed == 1 else "have"
            text = f"{count_of(self.failed)} {verb} given up, in {count_of(self.incidents, 'incident')}."
            yield Concern(text, "Requeue or discard", "#rk-incidents")
        for batch in [each for each in self.batches if each.has_paused_itself][:_MOST_BATCHES]:
            text = f"A requeue has paused itself, with {count_of(batch.total - batch.sent)} still to send."
            yield Concern(text, "Resume or cancel it", pages.address(self.site, "batch", batch.id))
        if self.open_breakers:
            verb = "is open, and holds its" if self.open_breakers == 1 else "are open, and hold their"
            text = f"{count_of(self.open_breakers, 'breaker')} {verb} jobs."
            yield Concern(text, "See the breakers", self._to("breakers"))
