"""Erasing one person's data: a dry run, and then the erasure. The value is never in an address."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.privacy import erasing
from celery_retrykit.operations.search.query import typed_argument
from django_retrykit.admin import pages


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request, "erase")
    typed, context = request.POST.get("argument", "").strip()[:2000], dict[str, Any]()
    if request.method == "POST":
        is_dry = "erase" not in request.POST or request.POST.get("checked") != typed
        try:
            pages.runtime_with_tasks()
            erased = context["erased"] = erasing.erase(
                dict([typed_argument(typed)]), by=pages.person(request), dry_run=is_dry
            )
        except Exception as error:
            more = "" if is_dry else " Some may be erased already; do it again for the rest."
            context["error"] = pages.in_words(error) + ("" if isinstance(error, RequeueError) else more)
        else:
            if erased.left:
                messages.warning(request, erased.left)
            if not is_dry:
                messages.success(
                    request, f"{erased.words} erased." if erased.is_anything else "Nothing of that is left."
                )
                for caution in erased.cautions:
                    messages.warning(request, caution)
                return HttpResponseRedirect(request.path)
    return pages.page(site, request, "erase", "Erase", typed=typed, own_address=request.path, **context)
