"""The form that moves the jobs of a queue that nobody reads."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations import moving
from celery_retrykit.operations.readiness import queues_being_read
from celery_retrykit.text import count_of, one_line
from django_retrykit.admin import pages


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request, "requeue")
    runtime, troubles = pages.runtime_with_tasks(), pages.obstacles()
    if not (source := one_line(request.GET.get("queue", ""), 255)):
        raise Http404("No such queue.")
    context: dict[str, Any] = {}
    if request.method == "POST":
        try:
            moved = moving.move(runtime, source, target := request.POST.get("to", ""), pages.person(request))
        except Exception as error:  # the person must hear of it, whichever server is down
            context["error"] = pages.in_words(error)
        else:
            if moved:
                pages.log_other(request, f"Queue {source}", f"Moved {count_of(moved)}.")
                messages.success(request, f"{count_of(moved)} moved to the queue {target}.")
            else:
                messages.warning(request, f"Nothing changed. The queue {source} has no job now.")
            return HttpResponseRedirect(pages.address(site, "overview"))
    with pages.reaching("the queue", troubles):
        context["length"] = moving.length_of(runtime, source)
    queues = sorted(name for name in queues_being_read(runtime) if not runtime.broker.route_of(name).kind)
    title = "Move the jobs of a queue"
    return pages.page(
        site, request, "move", title, "queues", troubles=troubles, source=source, queues=queues, **context
    )
