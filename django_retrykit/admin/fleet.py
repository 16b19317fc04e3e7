"""The pages of queues and of workers."""

import time
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.alerts.silence import standing_alerts
from celery_retrykit.operations.fleet import Fleet, readers_in_words, state_of
from celery_retrykit.policy.durations import in_words
from django_retrykit.admin import pages

_TONES = {"ok": "closed", "stuck": "failed", "stopping": "paused", "reconnecting": "paused"}


def alerts(troubles: list[str]) -> list[str]:
    """The troubles, followed by the alerts on silence and on EXPECT."""
    with pages.reaching("all that the alerts are about", [] if troubles else troubles):
        return [*troubles, *standing_alerts(pages.runtime_with_tasks())]
    return troubles


def queues_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    fleet, troubles = Fleet(pages.runtime_with_tasks()), alerts(pages.obstacles())
    context: dict[str, Any] = {}
    with pages.reaching("the queues", troubles):
        context["queues"] = [
            {
                "queue": queue,
                "oldest": None if queue.oldest is None else in_words(queue.oldest),
                "flow": fleet.flow(queue),
                "readers": readers_in_words(queue, queue.other_readers),
            }
            for queue in sorted(fleet.queues, key=lambda queue: not queue.has_jobs)
        ]
        context["unknowns"] = fleet.unknowns()
    return pages.page(site, request, "queues", "Queues", troubles=troubles, **context)


def workers_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    troubles, workers = alerts(pages.obstacles()), None
    with pages.reaching("the list of workers", troubles):
        workers = [
            {
                "worker": worker,
                "state": state_of(worker),
                "tone": _TONES[state_of(worker)],
                "since": time.time() - worker.alive_for,
                "running": [(job, in_words(job.seconds)) for job in worker.running],
                "unlisted": worker.slots_in_use - len(worker.running),
            }
            for worker in Fleet(pages.runtime_with_tasks()).workers
        ]
    return pages.page(site, request, "workers", "Workers", troubles=troubles, workers=workers)
