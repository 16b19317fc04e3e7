"""Requeues that run as batches: their progress, their controls and their receipts."""

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations import activity
from celery_retrykit.operations.requeue import cautions, pacing
from celery_retrykit.operations.requeue.batches import RequeueBatch
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import MOVING, UNFINISHED, Fate
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import count_of
from django_retrykit.admin import pages
from django_retrykit.models import BatchMember, FailedJob
from django_retrykit.stores.failures import row_of

_SHOWN = 100
_DONE = {"pause": "Paused", "resume": "Resumed", "cancel": "Cancelled"}


def list_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    batches = get_runtime().batches.latest(_SHOWN)
    troubles = pages.obstacles() if any(batch.status in UNFINISHED for batch in batches) else []
    return pages.page(site, request, "batches", "Batches", batches=batches, troubles=troubles)


def view(site: AdminSite, request: HttpRequest, batch_id: str) -> HttpResponse:
    pages.require(request)
    runtime = get_runtime()
    if (batch := runtime.batches.get(batch_id)) is None:
        raise Http404("No such requeue.")
    handle = RequeueBatch(runtime, batch_id)
    if request.method == "POST":
        pages.require(request, "requeue")
        action = request.POST.get("action", "")
        if action == "resume" and runtime.scope.is_foreign(batch.environment):
            messages.warning(request, "Nothing changed. Cancel it, and start one here.")
        elif action in _DONE and getattr(handle, action)(pages.person(request)):
            pages.log_other(request, f"Requeue {batch.id}", f"{_DONE[action]}.")
        else:
            messages.warning(request, f"Nothing changed: the requeue is {handle.whereabouts()}.")
        return HttpResponseRedirect(request.path)
    receipt, batch = handle.receipt(), handle.load()
    skipped = batch.tally.get(Fate.SKIPPED, 0)  # the tally may be a moment older than the receipt
    left = max(receipt.not_sent - skipped, 0)
    jobs = FailedJob.objects.filter(pk__in=BatchMember.objects.filter(batch_id=batch.id).values("job"))
    troubles = (
        [] if batch.is_settled else pages.obstacles(jobs.order_by().values_list("queue", flat=True)[:50])
    )
    if not (batch.is_settled or batch.note):
        out = jobs.filter(status=Status.REQUEUED).order_by().defer("message")[: pacing.TRIAL]
        troubles += cautions.of_pauses(pages.runtime_with_tasks(), map(row_of, out))
    return pages.page(
        site,
        request,
        "batch",
        f"Requeue of {count_of(batch.total)}",
        "batches",
        batch=batch,
        troubles=troubles,
        is_moving=batch.status in MOVING,
        is_unfinished=batch.status in UNFINISHED,
        receipt=receipt,
        skipped=skipped,
        failed_again=sum(receipt.failed_again.values()),
        time_left=in_words(round(left / batch.pace)) if batch.pace and not troubles else None,
        actions=activity.latest(runtime, batch.id),
    )
