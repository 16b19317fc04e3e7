"""What a job's page has of its tracked record: its story, and cancelling or stopping it."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations.search.found_jobs import FoundJob
from celery_retrykit.operations.stories import in_words
from celery_retrykit.operations.workflows.consequences import of_job
from celery_retrykit.operations.workflows.members import tracked_member
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.tracked import record_key
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.tracking.remote_control import has_remote_control
from django_retrykit.admin import pages

#: The states in which each action is offered.
_ACTIONS = {"cancel": ("unsent", "queued", "waiting", "held"), "stop": ("running",)}
_DONE = {
    "cancel": "Cancelled. It has a discarded row, from which it can be requeued.",
    "stop": "Its worker has been told to stop it.",
}


def records(*keys: str) -> list[Summary]:
    runtime = get_runtime()
    if not (runtime.tracks_jobs and runtime.database):
        return []
    return runtime.database.tracked_search.look_up(keys)


def key_of(task_id: str) -> str:
    """A task id may have a person's data in it, so an address has the record's key."""
    return record_key(task_id, get_runtime().scope.environment)


def story_address(site: AdminSite, task_id: str | None) -> str:
    """Empty if the job is not tracked."""
    return pages.address(site, "tracked_job", key_of(task_id)) if task_id and records(key_of(task_id)) else ""


def offered_for(job: FoundJob) -> str:
    offered = next((name for name, states in _ACTIONS.items() if job.state in states), "")
    return "" if offered == "stop" and not has_remote_control(get_runtime()) else offered


def shown(site: AdminSite, record: Summary, job: FoundJob) -> dict[str, Any]:
    story = job.story
    return {
        "tracked": job,
        "tracked_address": pages.address(site, "tracked_job", record.key),
        "due": record.due if job.state in ("queued", "waiting") else None,
        "worker": next((event.detail for event in reversed(story) if event.what == "started"), ""),
        "parent_id": record.parent_id,
        "parent_address": story_address(site, record.parent_id),
        "offered": offered_for(job),
        "story": [{"kind": event.what, "at": event.at, "title": in_words(event)} for event in story],
    }


def confirm(site: AdminSite, request: HttpRequest, record: Summary, job: FoundJob) -> HttpResponse:
    pages.require(request, "discard")
    runtime, action = get_runtime(), offered_for(job)
    consequences = of_job(runtime, action, tracked_member(runtime, record))
    title = f"{action.title()} this job?"
    return pages.page(
        site, request, "confirm_tracked", title, "jobs", job=job, action=action, consequences=consequences
    )


def act(request: HttpRequest, job: FoundJob) -> HttpResponse:
    pages.require(request, "discard")
    action, by = "stop" if request.POST.get("action") == "stop" else "cancel", pages.person(request)
    try:
        if job.stop(by) if action == "stop" else job.cancel(by):
            messages.success(request, _DONE[action])
            pages.log_other(request, job.task_name, "Stopped." if action == "stop" else "Cancelled.")
        else:
            messages.warning(request, f"Nothing changed. The job is {job.state} now.")
    except Exception as error:  # the person must hear of it, whichever server is down
        messages.error(request, pages.in_words(error))
    return HttpResponseRedirect(request.path)
