"""Requeue and discard, for one row, a selection or a whole filter: a confirmation, then the action, then its report."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any
from uuid import uuid4

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html

from celery_retrykit.capture import digest
from celery_retrykit.operations.activity import by_whom
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.operations.requeue import batches
from celery_retrykit.operations.requeue.actions import ONE_BY_ONE, REQUEUEABLE, Requeuer, whereabouts
from celery_retrykit.operations.requeue.queues import check_queue, warning_about
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import SENDABLE
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import count_of
from django_retrykit.admin import confirmation, pages, resuming
from django_retrykit.admin.choice import Choice
from django_retrykit.models import AT_ONCE, FailedJob, Selection
from django_retrykit.stores.batches import DatabaseBatches
from django_retrykit.stores.failures import row_of

#: A request that names no rate is paced if it has more jobs than this.
LARGE = 50


@admin.action(description="Requeue selected jobs", permissions=["requeue"])
def requeue(model_admin: Any, request: HttpRequest, jobs: Any) -> HttpResponse:
    return _Action(model_admin.admin_site, Choice(request, request.POST, jobs, "requeue")).respond()


@admin.action(description="Discard selected jobs", permissions=["discard"])
def discard(model_admin: Any, request: HttpRequest, jobs: Any) -> HttpResponse:
    return _Action(model_admin.admin_site, Choice(request, request.POST, jobs, "discard")).respond()


def confirm_view(site: admin.AdminSite, request: HttpRequest) -> HttpResponse:
    form, filters = request.GET, request.GET.copy()
    if (verb := form.get("action", "")) not in ("requeue", "discard"):
        raise Http404("No such action.")
    pages.require(request, verb)
    for name in confirmation.FIELDS:
        filters.pop(name, None)
    request.GET = filters  # type: ignore[assignment]
    try:
        jobs: Any = site.get_model_admin(FailedJob).get_changelist_instance(request).queryset
    except IncorrectLookupParameters:
        raise Http404("No such filter.") from None
    return confirmation.render(site, Choice(request, form, jobs, verb))


class _Action:
    def __init__(self, site: admin.AdminSite, choice: Choice) -> None:
        self.site, self.choice, self.request, self.runtime = site, choice, choice.request, get_runtime()
        self.requeuer = requeuer_for(self.request)
        self.store = DatabaseBatches(FailedJob.objects.db)
        self.back = HttpResponseRedirect(confirmation.way_back(site, choice))

    def respond(self) -> HttpResponse:
        choice, requeuer = self.choice, self.requeuer
        if choice.form.get("post") != "yes":
            return confirmation.render(self.site, choice)
        if not requeuer.any_environment:
            own = choice.confirmed.of_this_environment()
            requeuer.skipped += Counter(
                {"stored by another environment": choice.confirmed.count() - own.count()}
            )
            choice.confirmed = own
        if choice.verb == "discard":
            return self._discard()
        count = choice.confirmed.filter(status__in=(Status.FAILED, Status.DISCARDED))[: AT_ONCE + 1].count()
        try:
            rate, requeuer.queue = self._rate(count), check_queue(self.runtime, choice.form.get("queue"))
            requeuer.resuming = resuming.answer(choice.form)
            if requeuer.resuming.changes_the_message and (rate or count > 1):
                raise RequeueError(
                    "What becomes of a job's progress can be said for one job at a time, with no rate."
                )
        except RequeueError as error:
            return confirmation.render(self.site, choice, str(error))
        warning = warning_about(pages.runtime_with_tasks(), requeuer.queue)
        if warning and choice.form.get("sure_of") != requeuer.queue:
            return confirmation.render(self.site, choice, warning, doubted_queue=requeuer.queue)
        is_batch = (rate or count > AT_ONCE) and not self.runtime.app.conf.task_always_eager
        return (
            self._start_batch(rate)
            if is_batch or self.runtime.batches.get(self._batch_id)
            else self._requeue()
        )

    def _rate(self, count: int) -> float | None:
        if "rate" not in self.choice.form:
            return confirmation.DEFAULT_RATE if count > LARGE else None
        text = self.choice.form["rate"]
        return check_rate(text) if str(text).strip() else None

    @cached_property
    def _batch_id(self) -> str:
        """An id that is the same for both requests of a double click, so that they start one batch."""
        return digest(self.requeuer.by, self.requeuer.form or uuid4().hex, self.choice.form.get("seen", ""))[
            :12
        ]

    def _start_batch(self, rate: float | None) -> HttpResponse:
        choice, requeuer = self.choice, self.requeuer
        members: Any = Selection(choice.confirmed, (Status.FAILED, Status.DISCARDED))  # those are cancelled
        if choice.named:
            same = [
                each.job for each in choice.each_confirmed() if each.is_unchanged and each.state in SENDABLE
            ]
            members = [(job.job_id, job.generation) for job in same]
            changed = choice.confirmed.exclude(pk__in=[job.pk for job in same]).defer("message")
            requeuer.skipped.update(whereabouts(row_of(job)) for job in changed)
        title = choice.confirmed.title()
        _, count = batches.start(
            self.runtime, members, rate, requeuer.by, title, requeuer.queue, self._batch_id
        )
        if count:
            pages.log_other(self.request, title, f"Requeued {count_of(count)}.")
        elif self.runtime.batches.get(self._batch_id):
            return HttpResponseRedirect(pages.address(self.site, "batch", self._batch_id))
        requeuer.left_to.update(self.store.owned_among(choice.confirmed))
        del requeuer.left_to[self._batch_id]
        self._report("requeued", count)
        own = [self._batch_id] if count else list(requeuer.left_to)
        return HttpResponseRedirect(pages.address(self.site, "batch", own[0])) if len(own) == 1 else self.back

    def _requeue(self) -> HttpResponse:
        choice = self.choice
        if choice.across or len(choice.selected) > 1:  # a row that is named alone is taken from its batch
            self.requeuer.left_to.update(self.store.owned_among(choice.confirmed))
            owned = choice.confirmed.exclude(pk__in=self.store.unowned(choice.confirmed).values("pk"))
            choice.confirmed = choice.confirmed.exclude(
                pk__in=list(owned.exclude(status=Status.REQUEUED).values_list("pk", flat=True))
            )
        self._act(self.requeuer.requeue, (Status.REQUEUED,) if choice.is_again else REQUEUEABLE, "requeued")
        return self.back

    def _discard(self) -> HttpResponse:
        owners = self.store.owned_among(self.choice.confirmed)
        self._act(self.requeuer.discard, ONE_BY_ONE, "discarded")
        for batch_id in owners:
            batches.RequeueBatch(self.runtime, batch_id).receipt()  # which ends it, if it has nothing left
        if out := confirmation.still_out(self.site, self.choice):
            messages.warning(self.request, out)
        return self.back

    def _act(self, act: Callable[..., bool], states: tuple[str, ...], done: str) -> None:
        choice = self.choice
        if not choice.named:
            self.requeuer.skipped += choice.others()
        with self.requeuer as requeuer:
            for job, generation, state in choice.each_confirmed():
                try:
                    if act(job.job_id, generation, allowed=([state] if state in states else [])):
                        pages.log(self.request, [job], f"{done.capitalize()}.")
                except RequeueError as error:
                    requeuer.skipped[str(error).rstrip(".")] += 1
        self._report(done)

    def _report(self, done: str, batched: int = 0) -> None:
        request, requeuer, shown = self.request, self.requeuer, self.choice.form.get("count", "")
        report(request, requeuer, done)
        for batch_id, count in requeuer.left_to.items():
            link = (
                pages.address(self.site, "batch", batch_id),
                by_whom(getattr(self.store.get(batch_id), "by", "")),
            )
            sentence = '{} skipped: <a href="{}">a requeue that was started {}</a> is to send them.'
            messages.warning(request, format_html(sentence, count_of(count), *link))
        told = (
            batched + requeuer.repeats + sum((requeuer.done + requeuer.skipped + requeuer.left_to).values())
        )
        if shown.isdecimal() and len(shown) < 12 and int(shown) > told:
            sentence = '{} skipped: changed since you looked. <a href="{}">Activity</a> says by whom.'
            messages.warning(
                request,
                format_html(sentence, count_of(int(shown) - told), pages.address(self.site, "activity")),
            )
        elif not told:
            messages.warning(request, f"No job was {done}: none of those is failed any more.")


def requeuer_for(request: HttpRequest) -> Requeuer:
    return Requeuer(
        pages.runtime_with_tasks(),
        pages.person(request),
        form=str(pages.as_of(request) or ""),
        any_environment="any_environment" in request.POST,
    )


def report(request: HttpRequest, requeuer: Requeuer, done: str) -> None:
    changed = requeuer.done.total() + requeuer.repeats - len(requeuer.unroutable)
    if unroutable := requeuer.unroutable:
        messages.error(request, f"{count_of(len(unroutable))} could not be sent. {unroutable[0]}")
    if requeuer.trouble:
        messages.warning(
            request,
            f"{count_of(changed)} marked as {done}, but {changed - requeuer.sent:,} could not be sent to the "
            f"broker ({requeuer.trouble}). Nothing is lost: a worker sends them as soon as it can.",
        )
    elif changed:
        messages.success(request, f"{count_of(changed)} {done}.")
    if requeuer.under_way:
        under_way = f"A run is under way for {count_of(requeuer.under_way)}, and cannot be stopped."
        messages.warning(request, f"{under_way} No retry follows, and the timeline will show its outcome.")
    pages.say_skipped(request, requeuer.skipped)
