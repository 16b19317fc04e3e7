"""The page of one job, in any state. It joins what the job's row, its parked message and its tracked record say."""

import pprint
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.jobs import rows
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations import activity, order, progress, waiting
from celery_retrykit.operations.arguments import Arguments, redactor_for, redactor_for_parked
from celery_retrykit.operations.requeue.actions import ONE_BY_ONE, REQUEUEABLE, whereabouts
from celery_retrykit.operations.search.found_jobs import FoundJob
from celery_retrykit.operations.workflows.members import failed_member, parked_member, tracked_member
from celery_retrykit.policy.decision import Reason
from celery_retrykit.redaction import Redactor
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.text import clean, one_line
from django_retrykit.admin import pages, timeline, tracked, workflows
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import row_of

_VALUE_LIMIT = 10_000
_MOST_ARGUMENTS = 100


@dataclass
class JobPage:
    """Any of the three sources may be missing. The first that is there gives the arguments and the timeline."""

    site: AdminSite
    row: FailedJob | None = None
    parked: Parked | None = None
    tracked: tuple[Summary, FoundJob] | None = None
    reveal: bool = False
    troubles: list[str] = field(default_factory=list)

    def render(self, request: HttpRequest, own_address: str) -> HttpResponse:
        runtime, context = pages.runtime_with_tasks(), dict[str, Any]()
        if self.tracked:
            context |= tracked.shown(self.site, *self.tracked)
        if self.parked:
            context |= self._wait(self.parked)
        if self.row:
            context |= self._of_the_row(self.row)
        elif self.parked:
            context |= self._of_the_parked(self.parked)
        elif self.tracked:
            context |= self._of_the_record(*self.tracked)
        else:
            return pages.page(
                self.site, request, "job", "A job that is not known", "jobs", troubles=self.troubles
            )
        context["has_secrets"] = context.get("has_secrets") or context["steps"].has_secrets
        is_over = not (self.parked or self.row or context["offered"])
        refs = [waiting.job_id_in(self.parked.key)] if self.parked else []
        refs += [self.tracked[0].key] if self.tracked else []
        return pages.page(
            self.site,
            request,
            "job",
            context["task_name"] or "A message with no task",
            "changelist" if self.row else "waiting" if self.parked else "jobs",
            troubles=self.troubles + ([] if is_over else pages.obstacles([context.get("queue", "")])),
            actions=[each for ref in refs if ref and not self.row for each in activity.latest(runtime, ref)],
            own_address=own_address,
            **context,
        )

    def _wait(self, job: Parked) -> dict[str, Any]:
        runtime = get_runtime()
        context: dict[str, Any] = {"parked": job, "foreign": pages.foreign([job.environment])}
        with suppress(UnreadableMessage):
            envelope = runtime.codec.load(job.message)
            context["queue"] = envelope.route.queue
            context["ahead"] = job.kind == WaitKind.ORDER and order.ahead_of(runtime, envelope.header())
        return context

    def _attempts_so_far(self) -> list[dict[str, Any]]:
        with suppress(UnreadableMessage):
            if self.parked:
                return rows.story_of(get_runtime().codec.load(self.parked.message).header())
        return []

    def _of_the_row(self, job: FailedJob) -> dict[str, Any]:
        runtime, row, behind = get_runtime(), row_of(job), 0
        context, redactor = self._arguments(lambda: arguments_of(job))
        if "unopened" in context:
            redactor = redactor_for(runtime, row)
        if job.reason == Reason.ERASED:
            context["unopened"] = "They have been erased."
        if job.status == Status.FAILED:
            with suppress(UnreadableMessage):
                header = runtime.codec.load(runtime.need_failures().message(job.job_id)).header()
                behind = order.count_after(runtime, header)
        owners = runtime.batches.owners([(job.job_id, job.generation)] if row.state in REQUEUEABLE else [])
        is_out = job.status == Status.REQUEUED and job.send_at is None and job.running_since is None
        return context | {
            "job": job,
            "listed": job,
            "task_name": job.task_name,
            "task_id": job.task_id,
            "queue": job.queue,
            "part": redactor.text(job.part or ""),
            "steps": progress.of_row(runtime, row, self.reveal),
            "behind": behind and order.behind_in_words(behind),
            "can_requeue": row.state in REQUEUEABLE and job.reason != Reason.NEVER_RAN,
            "can_discard": row.state in ONE_BY_ONE,
            # A tracked job that the broker has lost is found by itself.
            "can_send_again": is_out and not (self.parked or self.tracked or self.troubles),
            "workflow": workflows.section(self.site, failed_member(runtime, row)),
            "whereabouts": whereabouts(row),
            "is_not_crashed": rows.is_crash_withdrawn(row),
            "batch": next(map(runtime.batches.get, owners.values()), None),
            "error": {"error_type": job.exception_type, "message": redactor.text(job.exception_message)},
            "traceback": redactor.text(job.traceback),
            "timeline": list(timeline.entries(job.history + self._attempts_so_far(), redactor)),
        }

    def _of_the_parked(self, job: Parked) -> dict[str, Any]:
        runtime = get_runtime()
        context, redactor = self._arguments(lambda: Arguments(runtime, None, runtime.codec.load(job.message)))
        with pages.reaching("the jobs of its workflow", self.troubles):
            context["workflow"] = workflows.section(self.site, parked_member(runtime, job))
        entries = list(timeline.entries(self._attempts_so_far(), redactor))
        return context | {
            "listed": job,
            "task_name": job.task_name,
            "task_id": job.task_id,
            "part": redactor.text(job.about.part if job.about else ""),
            "steps": progress.of_message(runtime, job.message, reveal=self.reveal),
            "timeline": entries,
            "error": next((entry for entry in reversed(entries) if entry.get("error_type")), None),
        }

    def _of_the_record(self, record: Summary, job: FoundJob) -> dict[str, Any]:
        runtime = get_runtime()
        return {
            "task_name": job.task_name,
            "task_id": job.task_id,
            "queue": job.queue,
            "part": job.redactor.text(job.about.part),
            "steps": progress.of_job(runtime, job.task_id),
            "workflow": workflows.section(self.site, tracked_member(runtime, record)),
        }

    def _arguments(self, load: Callable[[], Arguments]) -> tuple[dict[str, Any], Redactor]:
        """The arguments as the page shows them, and a redactor for its texts. More names may be secret by now."""
        try:
            arguments = load()
        except UnreadableMessage as error:
            runtime = get_runtime()
            known = redactor_for_parked(runtime, self.parked) if self.parked else runtime.settings.redactor()
            return {"unopened": str(error)}, known
        shown = arguments.named if self.reveal else arguments.masked
        return {
            "revealed": self.reveal,
            "arguments": [
                (one_line(str(k), 200), _show(v)) for k, v in list(shown.items())[:_MOST_ARGUMENTS]
            ],
            "more_arguments": max(len(shown) - _MOST_ARGUMENTS, 0),
            "has_secrets": arguments.masked != arguments.named,
        }, arguments.redactor


def arguments_of(job: FailedJob) -> Arguments:
    runtime = pages.runtime_with_tasks()
    return Arguments(runtime, row_of(job), runtime.codec.load(runtime.need_failures().message(job.job_id)))


def _show(value: object) -> str:
    try:
        text = repr(value)
        return clean(
            text if len(text) > _VALUE_LIMIT else pprint.pformat(value, sort_dicts=False), _VALUE_LIMIT
        )
    except (RecursionError, ValueError):  # too deep, or an integer too long to print
        return "(too large to show)"
