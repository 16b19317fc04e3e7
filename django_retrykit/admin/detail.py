"""One job: its error, arguments, timeline and the rest of its chain."""

import pprint
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed

from celery_retrykit.jobs import rows
from celery_retrykit.log import logger
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.policy.durations import in_words
from celery_retrykit.redaction import Redactor
from celery_retrykit.runtime import get_runtime
from celery_retrykit.text import clean, one_line
from django_retrykit.admin import pages
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import row_of

_VALUE_LIMIT = 10_000
_MOST_ARGUMENTS = 100
_MOST_STEPS = 50

_EVENTS = {
    "attempt": "Attempt {number} failed",
    "gave_up": "Gave up: {reason}",
    "recover_failed": "recover() failed too",
    "renamed": "Given a new task id, because {old_task_id} was revoked",
    "not_sent": "Could not be sent",
    "revealed": "Secrets revealed",
    "edited": "Arguments edited",
    "cancelled": "The run was cancelled",
}
_ADDITIONS = {"queue": "to the queue", "by": "by"}


def job_or_404(object_id: str) -> FailedJob:
    is_key = object_id.isascii() and object_id.isdigit() and len(object_id) < 19
    if job := FailedJob.objects.defer("message").filter(pk=int(object_id) if is_key else 0).first():
        return job
    raise Http404("No such job.")


def arguments_of(job: FailedJob) -> Arguments:
    runtime = pages.runtime_with_tasks()
    return Arguments(runtime, row_of(job), runtime.codec.load(runtime.need_failures().message(job.job_id)))


def view(site: AdminSite, request: HttpRequest, object_id: str) -> HttpResponse:
    pages.require(request)
    if request.method not in ("GET", "HEAD"):
        pages.require(request, "change")
        return HttpResponseNotAllowed(["GET"])
    return render(site, request, job_or_404(object_id))


def reveal_view(site: AdminSite, request: HttpRequest, object_id: str) -> HttpResponse:
    pages.require(request, "reveal")
    if request.method != "POST":
        return HttpResponseNotAllowed(["POST"])
    job, by = job_or_404(object_id), one_line(pages.person(request), 255)
    pages.log(request, [job], "Revealed its secrets.")
    logger.warning("%s: secrets revealed to %s", job, by)
    rows.change(
        get_runtime().need_failures(),
        job.job_id,
        lambda row: rows.with_events(row, rows.event("revealed", by=by)),
    )
    return render(site, request, job_or_404(object_id), reveal=True)


def render(site: AdminSite, request: HttpRequest, job: FailedJob, reveal: bool = False) -> HttpResponse:
    context: dict[str, Any] = {"job": job, "revealed": reveal}
    redactor = get_runtime().settings.redactor()
    try:
        arguments = arguments_of(job)
    except UnreadableMessage as error:
        context["unopened"] = str(error)
    else:
        redactor = arguments.redactor  # settings may name more secrets now than when the text was captured
        shown = arguments.named if reveal else arguments.masked
        context["arguments"] = [
            (one_line(str(k), 200), _show(v)) for k, v in list(shown.items())[:_MOST_ARGUMENTS]
        ]
        context["more_arguments"] = len(shown) - len(context["arguments"])
        context["has_secrets"] = arguments.masked != arguments.named
        context["steps"] = list(_later_steps(arguments.workflow))[:_MOST_STEPS]
    context["message"], context["traceback"] = (
        redactor.text(job.exception_message),
        redactor.text(job.traceback),
    )
    context["timeline"] = list(_timeline(job.history, redactor))
    return pages.page(
        site, request, "job", job.task_name or "A message with no task", "changelist", **context
    )


def _show(value: object) -> str:
    try:
        text = repr(value)
        return clean(
            text if len(text) > _VALUE_LIMIT else pprint.pformat(value, sort_dicts=False), _VALUE_LIMIT
        )
    except (RecursionError, ValueError):  # too deep, or an integer too long to print
        return "(too large to show)"


def _later_steps(workflow: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, role in (
        ("chain", "Then"),
        ("callbacks", "On success"),
        ("chord", "Chord body"),
        ("errbacks", "On error"),
    ):
        steps = workflow.get(key)
        steps = steps if isinstance(steps, list) else [steps]
        for step in reversed(steps) if key == "chain" else steps:
            if isinstance(step, Mapping):
                yield role, one_line(str(step.get("task")), 255)


def _timeline(history: list[dict[str, Any]], redactor: Redactor) -> Iterator[dict[str, Any]]:
    last_number, last_error = 0, None
    for event in history:
        name, number = event["event"], event.get("number", 0)
        if number > last_number + 1:
            yield {"kind": "gap", "title": f"{number - last_number - 1:,} more attempts, which are not kept"}
        error = event.get("error_type"), event.get("message", "")
        if name == "gave_up" and error == last_error:
            error = None, ""
        last_number, last_error = number, error
        words = {"number": number, "reason": "", "old_task_id": "", **event}
        title = _EVENTS.get(name, name.replace("_", " ").capitalize()).format_map(words).replace("_", " ")
        yield {
            "kind": name,
            "title": title
            + "".join(f" {word} {event[key]}" for key, word in _ADDITIONS.items() if event.get(key)),
            "batch": event.get("batch"),
            "at": datetime.fromisoformat(event["at"]),
            "error_type": error[0],
            "message": redactor.text(error[1]) or ", ".join(event.get("changed", ())),
            "wait": None if event.get("wait") is None else in_words(event["wait"]),
        }
