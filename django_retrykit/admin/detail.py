"""One job, failed or waiting: its error, arguments, timeline and the rest of its chain."""

import pprint
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.sending import parking_key_of
from celery_retrykit.log import logger
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations import activity, waiting
from celery_retrykit.operations.arguments import Arguments, redactor_for
from celery_retrykit.operations.requeue import ONE_BY_ONE, REQUEUEABLE, whereabouts
from celery_retrykit.policy.decision import Reason
from celery_retrykit.redaction import Redactor
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import clean, one_line
from django_retrykit.admin import pages, timeline
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import row_of

_VALUE_LIMIT = 10_000
_MOST_ARGUMENTS = 100
_MOST_STEPS = 50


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
    if request.method != "POST":  # as after a sign-in that had run out
        return HttpResponseRedirect(pages.address(site, "change", job_or_404(object_id).pk))
    job, by = job_or_404(object_id), one_line(pages.person(request), 255)
    pages.log(request, [job], "Revealed its secrets.")
    logger.warning("%s: secrets revealed to %s", job, by)
    activity.note(get_runtime(), by, "revealed", f"the secrets of {job}", ref=job.job_id)
    rows.change(
        get_runtime().need_failures(),
        job.job_id,
        lambda row: rows.with_events(row, rows.event("revealed", by=by)),
    )
    return render(site, request, job_or_404(object_id), reveal=True)


def render(site: AdminSite, request: HttpRequest, job: FailedJob, reveal: bool = False) -> HttpResponse:
    runtime, row, troubles = get_runtime(), row_of(job), pages.obstacles([job.queue])
    context, redactor = _arguments(partial(arguments_of, job), reveal)
    if "unopened" in context:
        redactor = redactor_for(runtime, row)
    if job.reason == Reason.ERASED:
        context["unopened"] = "They have been erased."
    parked, history = None, job.history
    if job.status == Status.REQUEUED:
        with pages.reaching("the waiting jobs", troubles):
            parked = waiting.peek(runtime, parking_key_of(row))
            history = history + (
                rows.story_of(runtime.codec.load(parked[1].message).header()) if parked else []
            )
    owners = runtime.batches.owners([(job.job_id, job.generation)] * (job.status == Status.FAILED))
    return pages.page(
        site,
        request,
        "job",
        job.task_name or "A message with no task",
        "changelist",
        troubles=troubles,
        job=job,
        state=row.state,
        can_requeue=row.state in REQUEUEABLE,
        can_discard=row.state in ONE_BY_ONE,
        whereabouts=whereabouts(row),
        batch=next(map(runtime.batches.get, owners.values()), None),
        parked=parked and parked[1],
        message=redactor.text(job.exception_message),
        traceback=redactor.text(job.traceback),
        timeline=list(timeline.entries(history, redactor)),
        own_address=pages.address(site, "change", job.pk),
        **context,
    )


def waiting_view(site: AdminSite, request: HttpRequest, key: str) -> HttpResponse:
    reveal = request.method == "POST"
    pages.require(request, *["reveal"] * reveal)
    runtime, key, troubles = pages.runtime_with_tasks(), one_line(key, 100), list[str]()
    job_id, found, context = waiting.job_id_in(key), None, dict[str, Any]()
    with pages.reaching("the waiting jobs", troubles):
        found = waiting.peek(runtime, key)
        context["is_gone"] = found is None
    if job := found and found[1]:
        if reveal:
            activity.note(
                runtime,
                pages.person(request),
                "revealed",
                f"the secrets of {job.task_name}[{job.task_id}]",
                ref=job_id,
            )
        context, redactor = _arguments(
            lambda: Arguments(runtime, None, runtime.codec.load(job.message)), reveal
        )
        with suppress(UnreadableMessage):
            envelope = runtime.codec.load(job.message)
            story = list(timeline.entries(rows.story_of(envelope.header()), redactor))
            errors = [entry for entry in story if entry.get("error_type")]
            context |= {"timeline": story, "error": errors and errors[-1], "queue": envelope.route.queue}
    return pages.page(
        site,
        request,
        "waiting_job",
        job.task_name if job else "A job that waited",
        "waiting",
        troubles=troubles + pages.obstacles([context.get("queue", "")]),
        job=job,
        row=FailedJob.objects.filter(job_id=job_id).only("status").first(),
        foreign=pages.foreign([job.environment] if job else []),
        actions=activity.latest(runtime, job_id) if job_id else [],
        own_address=request.path,
        **context,
    )


def _arguments(load: Callable[[], Arguments], reveal: bool) -> tuple[dict[str, Any], Redactor]:
    """What the page shows of them, and what masks its texts: settings may name more secrets now than they did."""
    try:
        arguments = load()
    except UnreadableMessage as error:
        return {"unopened": str(error)}, get_runtime().settings.redactor()
    shown = arguments.named if reveal else arguments.masked
    return {
        "revealed": reveal,
        "arguments": [(one_line(str(k), 200), _show(v)) for k, v in list(shown.items())[:_MOST_ARGUMENTS]],
        "more_arguments": max(len(shown) - _MOST_ARGUMENTS, 0),
        "has_secrets": arguments.masked != arguments.named,
        "steps": list(_later_steps(arguments.workflow))[:_MOST_STEPS],
    }, arguments.redactor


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
