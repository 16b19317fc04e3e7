"""Edit and requeue."""

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict

from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.requeue import cautions
from celery_retrykit.operations.requeue.actions import REQUEUEABLE, Requeuer, whereabouts
from celery_retrykit.operations.workflows.consequences import of_rows
from celery_retrykit.text import one_line
from django_retrykit.admin import actions, argument_text, detail, job_page, pages, resuming
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import row_of


def view(site: AdminSite, request: HttpRequest, object_id: str) -> HttpResponse:
    pages.require(request, "change", "requeue")
    job, form, requeuer = detail.job_or_404(object_id), request.POST, actions.requeuer_for(request)
    back = HttpResponseRedirect(pages.address(site, "change", job.pk))
    try:
        arguments = job_page.arguments_of(job)
        text = argument_text.write(arguments.masked)
        if request.method != "POST" and row_of(job).state not in REQUEUEABLE:
            raise RequeueError(f"The job was {whereabouts(row_of(job))}.")
    except (UnreadableMessage, RequeueError) as refusal:
        messages.error(request, f"The arguments cannot be edited. {refusal}")
        return back
    error, asks = None, False
    if request.method == "POST":
        text = form.get("arguments", "")
        try:
            _save(requeuer, job, arguments, form)
        except RequeueError as refusal:
            error, asks = one_line(str(refusal), 1000), isinstance(refusal, argument_text.Unsure)
            job = detail.job_or_404(object_id)
        else:
            if requeuer.done:
                pages.log(request, [job], f"{next(iter(requeuer.done)).capitalize()}.")
            actions.report(
                request, requeuer, "requeued, with no edit" if "requeued" in requeuer.done else "requeued"
            )
            return back
    return pages.page(
        site,
        request,
        "edit",
        "Edit and requeue",
        "changelist",
        troubles=pages.obstacles([job.queue]) + cautions.of_rows(arguments.runtime, [row_of(job)]),
        job=job,
        message=arguments.redactor.text(job.exception_message),
        can_requeue=row_of(job).state in REQUEUEABLE,
        text=text,
        rows=min(text.count("\n") + 2, 30),
        types=list(argument_text.typed_places(arguments.masked))[:30],
        error=error,
        consequences=of_rows(arguments.runtime, "requeue", [row_of(job)]),
        asks=asks,
        **resuming.asked(job, form),
        foreign=pages.foreign([job.environment]),
        own_address=request.path,
    )


def _save(requeuer: Requeuer, job: FailedJob, arguments: Arguments, form: QueryDict) -> None:
    row = row_of(job)
    if requeuer.has_changed(row):
        requeuer.repeats += 1
        return
    if form.get("generation", str(job.generation)) == str(job.generation):
        named = argument_text.read(
            form.get("arguments", ""), arguments.named, arguments.masked, "sure" in form
        )
        argument_text.check_masks(form.get("arguments", ""), arguments.redactor_with(named).value(named))
        requeuer.resuming = resuming.answer(form)
        with requeuer:
            requeuer.requeue(job.job_id, job.generation, *arguments.split(named), REQUEUEABLE)
    if not (requeuer.done or requeuer.repeats):
        since = next(iter(requeuer.skipped), whereabouts(row))
        raise RequeueError(
            f"Not saved: since you opened this form, the job was {since}. Your text is kept below."
        )
