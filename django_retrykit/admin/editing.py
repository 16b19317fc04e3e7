"""Edit and requeue."""

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.requeue import Requeuer
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import one_line
from django_retrykit.admin import actions, argument_text, detail, pages

_EDITABLE = (Status.FAILED, Status.RECOVERED)


def view(site: AdminSite, request: HttpRequest, object_id: str) -> HttpResponse:
    pages.require(request, "change", "requeue")
    job = detail.job_or_404(object_id)
    back = HttpResponseRedirect(pages.address(site, "change", job.pk))
    try:
        if job.status not in _EDITABLE or request.POST.get("generation", str(job.generation)) != str(
            job.generation
        ):
            raise RequeueError(f"The job has changed since you looked; it is {job.status} now.")
        arguments = detail.arguments_of(job)
        text = argument_text.write(arguments.masked)
    except (UnreadableMessage, RequeueError) as refusal:
        messages.error(request, f"The arguments cannot be edited. {refusal}")
        return back

    error = None
    if request.method == "POST":
        text = request.POST.get("arguments", "")
        requeuer = Requeuer(arguments.runtime, pages.person(request))
        try:
            args, kwargs = arguments.split(argument_text.read(text, arguments.named, arguments.masked))
            changed = requeuer.requeue(job.job_id, job.generation, args, kwargs, _EDITABLE)
        except RequeueError as refusal:
            error = one_line(str(refusal), 1000)
        else:
            if changed:
                pages.log(request, [job], "Edited and requeued.")
            else:
                messages.warning(request, "Nothing changed: someone else acted on the job first.")
            actions.report(request, requeuer, int(changed), "requeued")
            return back
    types = list(argument_text.typed_places(arguments.masked))[:30]
    rows = min(text.count("\n") + 2, 30)
    return pages.page(
        site,
        request,
        "edit",
        "Edit and requeue",
        "changelist",
        job=job,
        text=text,
        rows=rows,
        types=types,
        error=error,
    )
