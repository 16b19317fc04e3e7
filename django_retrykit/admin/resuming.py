"""What a person decides of a job's progress, and of its turn."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict

from celery_retrykit.operations import order, progress, waiting
from celery_retrykit.operations.requeue.resuming import RUN, SKIP, Resuming, typed_result
from celery_retrykit.text import one_line
from django_retrykit.admin import pages
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import row_of


def asked(job: FailedJob, form: QueryDict, default: str = "") -> dict[str, Any]:
    return {
        "steps": progress.of_row(pages.runtime_with_tasks(), row_of(job)),
        "chosen": form.get("progress", default),
        "typed_result": form.get("result", ""),
    }


def answer(form: QueryDict) -> Resuming:
    """Raises RequeueError."""
    chosen = str(form.get("progress", ""))
    afresh = {"afresh": True, "resume": False}.get(chosen)
    return Resuming(
        afresh, chosen if chosen in (RUN, SKIP) else None, typed_result(str(form.get("result", "")))
    )


def stop_waiting_view(site: AdminSite, request: HttpRequest, key: str) -> HttpResponse:
    pages.require(request, "discard")
    runtime, key = pages.runtime_with_tasks(), one_line(key, 100)
    if request.method == "POST":
        found = waiting.peek(runtime, key)
        header = runtime.codec.load(found[1].message).header() if found else None
        if header and order.stop_waiting(
            runtime, header, request.POST.get("first", ""), pages.person(request)
        ):
            messages.success(request, "The jobs of its key go on without the first.")
        else:
            messages.warning(
                request, "Nothing changed. The job no longer waits for that one, or that one has turned up."
            )
    return HttpResponseRedirect(pages.address(site, "waiting_job", key))
