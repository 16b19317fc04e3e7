"""The log of what people have done."""

import math
from contextlib import suppress

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.operations.activity import latest
from celery_retrykit.runtime import get_runtime
from django_retrykit.admin import pages
from django_retrykit.models import FailedJob, StoredBatch

_PER_PAGE = 100


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    before = None
    with suppress(KeyError, ValueError):
        before = seconds if math.isfinite(seconds := float(request.GET["before"])) else None
    actions = latest(get_runtime(), None, _PER_PAGE + 1, before)
    refs = {action.ref for action in actions}
    jobs = FailedJob.objects.filter(job_id__in=refs).values_list("job_id", "pk")
    batches = StoredBatch.objects.using(FailedJob.objects.db).filter(pk__in=refs).values_list("pk", flat=True)
    links = {job_id: pages.address(site, "change", pk) for job_id, pk in jobs}
    links |= {pk: pages.address(site, "batch", pk) for pk in batches}
    return pages.page(
        site,
        request,
        "activity",
        "Activity",
        entries=[(action, links.get(action.ref)) for action in actions[:_PER_PAGE]],
        older=repr(actions[_PER_PAGE - 1].at) if len(actions) > _PER_PAGE else None,
    )
