"""Requeue and discard, for one row, a selection or a whole filter: a confirmation, then the action."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Count
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations.batches import check_rate
from celery_retrykit.operations.dry_run import NO_SUCH_TASK, obstacle
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.queues import check_queue, doubt_about, known_queues
from celery_retrykit.operations.requeue import ONE_BY_ONE, Requeuer
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Status
from django_retrykit.admin import pages
from django_retrykit.models import AT_ONCE, FailedJobQuerySet
from django_retrykit.stores.failures import PART, row_of, to_database

#: More jobs than this are paced unless the person says otherwise, at DEFAULT_RATE a second.
LARGE = 50
DEFAULT_RATE = 10
_CHECKED = 100


@admin.action(description="Requeue selected jobs", permissions=["requeue"])
def requeue(model_admin: Any, request: HttpRequest, jobs: Any) -> HttpResponse | None:
    return _Action(model_admin.admin_site, request, jobs, "requeue").respond()


@admin.action(description="Discard selected jobs", permissions=["discard"])
def discard(model_admin: Any, request: HttpRequest, jobs: Any) -> HttpResponse | None:
    return _Action(model_admin.admin_site, request, jobs, "discard").respond()


class _Action:
    def __init__(
        self, site: admin.AdminSite, request: HttpRequest, jobs: FailedJobQuerySet, verb: str
    ) -> None:
        self.site, self.request, self.jobs, self.verb = site, request, jobs.order_by(), verb
        self.done = {"requeue": "requeued", "discard": "discarded"}[verb]
        self.selected = request.POST.getlist(ACTION_CHECKBOX_NAME)
        self.across = request.POST.get("select_across", "0") not in ("0", "", "False")
        self.allowed: tuple[str, ...] = (Status.FAILED,)
        self.queue: str | None = None
        if len(self.selected) == 1 and not self.across:
            self.allowed = ONE_BY_ONE if verb == "discard" else (Status.FAILED, Status.RECOVERED)

    def respond(self) -> HttpResponse | None:
        if self.request.POST.get("post") != "yes":
            return self._confirm()
        if self.verb == "requeue":
            failed = self._as_confirmed().filter(status=Status.FAILED)
            count = failed[: AT_ONCE + 1].count()
            try:
                rate, self.queue = (
                    self._rate(count),
                    check_queue(get_runtime(), self.request.POST.get("queue")),
                )
            except RequeueError as error:
                return self._confirm(str(error))
            if doubt := doubt_about(pages.runtime_with_tasks(), self.queue):
                messages.warning(self.request, doubt)
            if count and (rate or count > AT_ONCE):
                return self._start_batch(failed, rate)
        self._act()
        if self.request.POST.get("from_job") and self.selected:
            return HttpResponseRedirect(pages.address(self.site, "change", self.selected[0]))
        return None

    def _rate(self, count: int) -> float | None:
        if "rate" not in self.request.POST:
            return DEFAULT_RATE if count > LARGE else None
        text = self.request.POST["rate"].strip()
        return check_rate(text) if text else None

    def _confirm(self, error: str | None = None) -> HttpResponse:
        groups = list(
            self.jobs.values("task_name", "queue", "status").annotate(count=Count("*")).order_by("-count")
        )
        eligible = [group for group in groups if group["status"] in self.allowed]
        count = sum(group["count"] for group in eligible)
        return pages.page(
            self.site,
            self.request,
            "confirm",
            f"{self.verb.capitalize()} {pages.count_of(count)}?",
            "changelist",
            verb=self.verb,
            count=count,
            skipped=sum(group["count"] for group in groups) - count,
            groups=eligible,
            checked=self._dry_run(eligible) if self.verb == "requeue" else 0,
            rate=self.request.POST.get("rate", str(DEFAULT_RATE) if count > LARGE else ""),
            error=error,
            queue=self.request.POST.get("queue", ""),
            queues=known_queues(get_runtime()),
            selected=self.selected,
            across=self.across,
            from_job=self.request.POST.get("from_job"),
            as_of=str(time.time()),
        )

    def _dry_run(self, groups: list[dict[str, Any]]) -> int:
        """Note in each group what stands in its way, and return how many jobs' arguments were checked."""
        runtime = pages.runtime_with_tasks()
        found: defaultdict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)
        for job in self.jobs.defer(None).filter(status__in=self.allowed).order_by("-failed_at")[:_CHECKED]:
            message = (
                bytes(job.message) if len(job.message) < PART else runtime.need_failures().message(job.job_id)
            )
            found[job.task_name, job.queue][obstacle(runtime, row_of(job), message)] += 1
        for group in groups:
            counts = found[group["task_name"], group["queue"]]
            group["checked"] = counts.total()
            group["obstacles"] = [(text, count) for text, count in counts.items() if text]
            if runtime.task_named(group["task_name"]) is None:
                group["obstacles"] = [(NO_SUCH_TASK, group["count"])]
        return sum(counts.total() for counts in found.values())

    def _start_batch(self, failed: FailedJobQuerySet, rate: float | None) -> HttpResponse | None:
        title = "{}: {}".format(*failed.values_list("task_name", "exception_type")[0])
        title = title if "fingerprint" in self.request.GET else "A selection of failed jobs"
        requeued = failed.requeue(rate, by=pages.person(self.request), title=title, queue=self.queue)
        pages.log_other(self.request, title, f"Requeued {pages.count_of(requeued)}.")
        messages.success(self.request, f"Requeueing {pages.count_of(requeued)}.")
        return (
            HttpResponseRedirect(pages.address(self.site, "batch", requeued.batch.id))
            if requeued.batch
            else None
        )

    def _as_confirmed(self) -> FailedJobQuerySet:
        """Without the rows that failed after the confirmation was shown, such as by this very click's twin."""
        with suppress(KeyError, ValueError, OverflowError, OSError):
            as_of = datetime.fromtimestamp(float(self.request.POST["as_of"]), UTC)
            return self.jobs.filter(failed_at__lte=to_database(as_of))
        return self.jobs

    def _act(self) -> None:
        requeuer = Requeuer(get_runtime(), pages.person(self.request), queue=self.queue)
        act = requeuer.requeue if self.verb == "requeue" else requeuer.discard
        total, changed = self.jobs.count(), 0
        for job in self._as_confirmed().with_status(self.allowed):
            try:
                if act(job.job_id, job.generation, allowed=self.allowed):
                    changed += 1
                    pages.log(self.request, [job], f"{self.done.capitalize()}.")
            except RequeueError as error:
                messages.error(self.request, f"{job}: {error}")
        report(self.request, requeuer, changed, self.done)
        if total > changed:
            skipped = f"{pages.count_of(total - changed)} skipped: not failed, or changed since you looked."
            messages.warning(self.request, skipped)


def report(request: HttpRequest, requeuer: Requeuer, changed: int, done: str) -> None:
    if unroutable := requeuer.unroutable:
        changed -= len(unroutable)
        messages.error(request, f"{pages.count_of(len(unroutable))} could not be sent. {unroutable[0]}")
    if requeuer.trouble:
        messages.warning(
            request,
            f"{pages.count_of(changed)} marked as {done}, but {changed - requeuer.sent:,} could not be sent to the "
            f"broker ({requeuer.trouble}). Nothing is lost: a worker sends them as soon as it can.",
        )
    elif changed:
        messages.success(request, f"{pages.count_of(changed)} {done}.")
