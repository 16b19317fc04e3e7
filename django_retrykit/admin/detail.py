"""The three addresses of a job's page: by its row, by its parked message and by its record. Each finds the others."""

from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect

from celery_retrykit.jobs import rows
from celery_retrykit.log import logger
from celery_retrykit.operations import activity, waiting
from celery_retrykit.operations.search.jobs import find_jobs
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import one_line
from celery_retrykit.waiting.cancelling import parked_keys
from celery_retrykit.waiting.parking import parking_key_of
from django_retrykit.admin import pages, tracked
from django_retrykit.admin.job_page import JobPage
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import row_of

_ENDED_BADLY = (Status.FAILED, Status.DISCARDED)


def job_or_404(object_id: str) -> FailedJob:
    is_key = object_id.isascii() and object_id.isdigit() and len(object_id) < 19
    if job := FailedJob.objects.defer("message").filter(pk=int(object_id) if is_key else 0).first():
        return job
    raise Http404("No such job.")


def view(site: AdminSite, request: HttpRequest, object_id: str) -> HttpResponse:
    pages.require(request)
    if request.method not in ("GET", "HEAD"):
        pages.require(request, "change")
        return HttpResponseNotAllowed(["GET"])
    return _render_row(JobPage(site, job_or_404(object_id)), request)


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
    return _render_row(JobPage(site, job_or_404(object_id), reveal=True), request)


def _render_row(page: JobPage, request: HttpRequest) -> HttpResponse:
    assert page.row
    if page.row.status == Status.REQUEUED:
        _add_parked(page, parking_key_of(row_of(page.row)))
    if not pages.foreign([page.row.environment]):
        _add_tracked(page, tracked.key_of(page.row.task_id))
    return page.render(request, pages.address(page.site, "change", page.row.pk))


def waiting_view(site: AdminSite, request: HttpRequest, key: str) -> HttpResponse:
    page, key = JobPage(site), one_line(key, 100)
    pages.require(request, *(["reveal"] if request.method == "POST" else []))
    job_id = waiting.job_id_in(key)
    _add_parked(page, key)
    page.row = FailedJob.objects.defer("message").filter(job_id=job_id).first()
    if request.method == "POST" and (job := page.parked):
        subject, page.reveal = f"the secrets of {job.task_name}[{job.task_id}]", True
        activity.note(get_runtime(), pages.person(request), "revealed", subject, ref=job_id)
    if known := page.parked or page.row:
        _add_tracked(page, tracked.key_of(known.task_id))
    # The record's address stays good when the job stops waiting.
    return page.render(
        request, pages.address(site, "tracked_job", page.tracked[0].key) if page.tracked else request.path
    )


def tracked_view(site: AdminSite, request: HttpRequest, key: str) -> HttpResponse:
    pages.require(request)
    _add_tracked(page := JobPage(site), one_line(key, 32))
    if page.tracked is None:
        return page.render(request, request.path)
    record, job = page.tracked
    if request.method == "POST":
        return tracked.act(request, job)
    if (offered := tracked.offered_for(job)) and request.GET.get("confirm") == offered:
        return tracked.confirm(site, request, record, job)
    with pages.reaching("the waiting jobs", page.troubles):
        for _, parked_key in list(parked_keys(get_runtime(), job.task_id))[:1]:
            _add_parked(page, parked_key)
    own = FailedJob.objects.of_this_environment().defer("message").filter(task_id=job.task_id)
    # Any other failed row is of an earlier job that had the same task id.
    page.row = (own.filter(job_id=job.row_id) if job.row_id else own.exclude(status__in=_ENDED_BADLY)).first()
    return page.render(request, request.path)


def _add_parked(page: JobPage, key: str) -> None:
    with pages.reaching("the waiting jobs", page.troubles):
        page.parked = found[1] if (found := waiting.peek(get_runtime(), key)) else None


def _add_tracked(page: JobPage, key: str) -> None:
    pages.runtime_with_tasks()
    for record in tracked.records(key):
        job = next(find_jobs(task_id=record.task_id), None)
        if job and record.key == tracked.key_of(job.task_id):
            page.tracked = record, job
