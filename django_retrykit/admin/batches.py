"""Requeues that run as batches: their progress, their controls and their receipts."""

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.jobs import dispatcher
from celery_retrykit.operations.batches import RequeueBatch
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import MOVING
from django_retrykit.admin import pages

_SHOWN = 100
_DONE = {"pause": "Paused", "resume": "Resumed", "cancel": "Cancelled"}


def list_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    return pages.page(site, request, "batches", "Batches", batches=get_runtime().batches.latest(_SHOWN))


def view(site: AdminSite, request: HttpRequest, batch_id: str) -> HttpResponse:
    pages.require(request)
    runtime = get_runtime()
    if (batch := runtime.batches.get(batch_id)) is None:
        raise Http404("No such requeue.")
    handle = RequeueBatch(runtime, batch_id)
    if request.method == "POST":
        pages.require(request, "requeue")
        action = request.POST.get("action", "")
        if action in _DONE and getattr(handle, action)(pages.person(request)):
            pages.log_other(request, f"Requeue {batch.id}", f"{_DONE[action]}.")
            messages.success(request, f"{_DONE[action]}.")
        else:
            messages.warning(request, f"Nothing changed: the requeue is {batch.status}.")
        return HttpResponseRedirect(request.path)
    troubles: list[str] = []
    with pages.reaching("the dispatcher's heartbeat", troubles):
        if batch.status in MOVING and not dispatcher.is_alive(runtime):
            troubles.append("No dispatcher is alive, so this requeue is not moving. Start a worker.")
    receipt = handle.receipt()
    return pages.page(
        site,
        request,
        "batch",
        f"Requeue of {pages.count_of(batch.total)}",
        "batches",
        batch=batch,
        troubles=troubles,
        is_moving=batch.status in MOVING,
        receipt=receipt,
        failed_again=sum(receipt.failed_again.values()),
        time_left=in_words(round(receipt.not_sent / batch.pace)) if batch.pace else None,
    )
