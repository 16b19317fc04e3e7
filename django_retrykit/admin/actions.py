"""Requeue and discard, for one row, a selection or a whole filter: a confirmation, then the deed."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Count
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.jobs.kit import get_kit
from celery_retrykit.jobs.requeue import ONE_BY_ONE, RequeueError, Requeuer
from celery_retrykit.stores.failures import Status
from django_retrykit.admin import pages
from django_retrykit.models import FailedJobQuerySet
from django_retrykit.stores.failures import to_database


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
        if len(self.selected) == 1 and not self.across:
            self.allowed = ONE_BY_ONE if verb == "discard" else (Status.FAILED, Status.RECOVERED)

    def respond(self) -> HttpResponse | None:
        if self.request.POST.get("post") != "yes":
            return self._confirm()
        self._act()
        if self.request.POST.get("from_job") and self.selected:
            return HttpResponseRedirect(pages.address(self.site, "change", self.selected[0]))
        return None

    def _confirm(self) -> HttpResponse:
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
            verb=self.verb,
            count=count,
            skipped=sum(group["count"] for group in groups) - count,
            groups=eligible,
            selected=self.selected,
            across=self.across,
            from_job=self.request.POST.get("from_job"),
            as_of=str(time.time()),
        )

    def _as_confirmed(self) -> FailedJobQuerySet:
        """Without the rows that failed after the confirmation was shown, such as by this very click's twin."""
        with suppress(KeyError, ValueError, OverflowError, OSError):
            as_of = datetime.fromtimestamp(float(self.request.POST["as_of"]), UTC)
            return self.jobs.filter(failed_at__lte=to_database(as_of))
        return self.jobs

    def _act(self) -> None:
        requeuer = Requeuer(get_kit(), pages.person(self.request))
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
    if requeuer.trouble:
        messages.warning(
            request,
            f"{pages.count_of(changed)} marked as {done}, but {changed - requeuer.sent:,} could not be sent to the "
            f"broker ({requeuer.trouble}). Nothing is lost: a worker sends them as soon as it can.",
        )
    elif changed:
        messages.success(request, f"{pages.count_of(changed)} {done}.")
