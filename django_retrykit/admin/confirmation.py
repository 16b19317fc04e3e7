"""The page that asks before a requeue or a discard, with its dry run."""

from collections import Counter, defaultdict
from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Count, Max
from django.http import HttpResponse, QueryDict
from django.utils.html import format_html
from django.utils.http import urlencode

from celery_retrykit.operations.requeue import cautions, pacing
from celery_retrykit.operations.requeue.dry_run import NO_SUCH_TASK, obstacle
from celery_retrykit.operations.requeue.queues import known_queues
from celery_retrykit.operations.workflows.consequences import MOST_ROWS, of_rows
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Row, Status
from celery_retrykit.text import count_of
from django_retrykit.admin import pages, resuming
from django_retrykit.admin.choice import Choice
from django_retrykit.models import FailedJob, FailedJobQuerySet
from django_retrykit.stores.batches import DatabaseBatches
from django_retrykit.stores.failures import PART, row_of
from django_retrykit.templatetags.retrykit import masked

DEFAULT_RATE = 10
#: The fields of the form that say what is chosen. In an address, they come after the list's filters.
FIELDS = ("action", ACTION_CHECKBOX_NAME, "select_across", "back", "again", "from_job")
_CHECKED = 100
_MOST_PARTS = 20


def render(
    site: AdminSite, choice: Choice, error: str | None = None, doubted_queue: str | None = None
) -> HttpResponse:
    request, verb, form = choice.request, choice.verb, choice.form
    store, jobs = DatabaseBatches(FailedJob.objects.db), choice.eligible
    is_one = len(choice.selected) == 1 and not choice.across
    owners = store.owned_among(jobs) if verb == "requeue" else {}
    jobs = store.unowned(jobs) if owners and not is_one else jobs
    groups = list(jobs.values("task_name", "queue").annotate(count=Count("*")).order_by("-count"))
    count, states = (
        sum(group["count"] for group in groups),
        dict(jobs.values_list("status").annotate(jobs=Count("*"))),
    )
    parts = list(
        jobs.values_list("part")
        .annotate(count=Count("*"), one=Max("pk"))
        .order_by("-count", "part")[: _MOST_PARTS + 1]
    )
    examples = FailedJob.objects.defer("message", "traceback", "history").in_bulk([pk for *_, pk in parts])
    back, others = way_back(site, choice), choice.others()
    one = jobs.defer("message").first() if verb == "requeue" and count == 1 else None
    return pages.page(
        site,
        request,
        "confirm",
        f"{verb.capitalize()} {count_of(count)}?" if count else f"Nothing to {verb}",
        "changelist",
        troubles=pages.obstacles(group["queue"] for group in groups) + _cautions(jobs)
        if verb == "requeue"
        else [],
        verb=verb,
        is_again=choice.is_again,
        doubted_queue=doubted_queue,
        cancelled=states.get(Status.DISCARDED, 0),
        recovered=states.get(Status.RECOVERED, 0),
        count=count,
        groups=groups,
        parts=[
            (
                part and masked(part, examples.get(pk)),
                n,
                choice.across and part is not None and _address(site, choice, back, part=part),
            )
            for part, n, pk in parts[:_MOST_PARTS]
        ],
        more_parts=len(parts) > _MOST_PARTS,
        others=others.most_common(10),
        unfit=choice.jobs.count() - count - sum(owners.values()) - others.total() if choice.across else 0,
        owners=[(store.get(batch_id), n) for batch_id, n in owners.items()],
        is_one=is_one,
        consequences=of_rows(get_runtime(), verb, _newest(jobs, MOST_ROWS + 1)),
        foreign=pages.foreign(jobs.values_list("environment", flat=True).distinct()),
        requeued=states.get(Status.REQUEUED, 0),
        still_out=still_out(site, choice),
        can_pace=count > 1,
        checked=_dry_run(jobs, groups, is_asked=bool(one)) if verb == "requeue" else 0,
        rate=form.get("rate", str(DEFAULT_RATE) if count > pacing.TRIAL else ""),
        error=error,
        queue=form.get("queue", ""),
        queues=known_queues(get_runtime()),
        selected=choice.selected,
        across=choice.across,
        seen=choice.snapshot(jobs),
        back=back,
        list_address=list_address(site, request.GET),
        own_address=_address(site, choice, back),
        **(resuming.asked(one, form, "resume") if one else {}),
    )


def list_address(site: AdminSite, filters: QueryDict) -> str:
    return f"{pages.address(site, 'changelist')}?{filters.urlencode()}".rstrip("?")


def way_back(site: AdminSite, choice: Choice) -> str:
    if choice.form.get("from_job") and choice.selected:
        return pages.address(site, "change", choice.selected[0])
    return pages.way_back(choice.request, list_address(site, choice.request.GET), choice.form)


def still_out(site: AdminSite, choice: Choice) -> str:
    """When an incident's failed jobs are discarded, a sentence about its other jobs, which are requeued."""
    filters = choice.request.GET
    if not (choice.verb == "discard" and choice.across and filters.get("status__exact") == Status.FAILED):
        return ""
    same = {
        name: filters[name]
        for name in ("fingerprint", "part", "task_name", "exception_type")
        if name in filters
    }
    if not (count := FailedJob.objects.filter(**same, status=Status.REQUEUED).count()):
        return ""
    address = f"{pages.address(site, 'changelist')}?{urlencode(same | {'status__exact': Status.REQUEUED})}"
    verb = "is" if count == 1 else "are"
    return format_html(
        '<a href="{}">{} like these {} out</a>: requeued already, and left to run. To stop those, discard them too.',
        address,
        count_of(count),
        verb,
    )


def _address(site: AdminSite, choice: Choice, back: str, **filters: str) -> str:
    """A URL from which this page can be fetched, so that the Back button does not send a form again."""
    chosen = {"action": choice.verb, "select_across": int(choice.across), "back": back}
    chosen |= {"again": 1} if choice.is_again else {}
    selected = {ACTION_CHECKBOX_NAME: choice.selected[:1] if choice.across else choice.selected}
    query: dict[str, Any] = dict(choice.request.GET.lists()) | filters | chosen | selected
    return f"{pages.address(site, 'confirm')}?{urlencode(query, doseq=True)}"


def _newest(jobs: FailedJobQuerySet, most: int) -> list[Row]:
    keys = list(jobs.order_by("-failed_at").values_list("pk", flat=True)[:most])
    return list(map(row_of, FailedJob.objects.filter(pk__in=keys).defer("message")))


def _cautions(jobs: FailedJobQuerySet) -> list[str]:
    return cautions.of_rows(pages.runtime_with_tasks(), _newest(jobs, cautions.MOST_ROWS))


def _dry_run(jobs: FailedJobQuerySet, groups: list[dict[str, Any]], is_asked: bool) -> int:
    """Note in each group what stands in its way, and return how many jobs' arguments were checked."""
    runtime = pages.runtime_with_tasks()
    found: defaultdict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)
    for job in jobs.defer(None).order_by("-failed_at")[:_CHECKED]:
        message = (
            bytes(job.message) if len(job.message) < PART else runtime.need_failures().message(job.job_id)
        )
        found[job.task_name, job.queue][obstacle(runtime, row_of(job), message, is_asked)] += 1
    for group in groups:
        counts = found[group["task_name"], group["queue"]]
        group["checked"] = counts.total()
        group["obstacles"] = [(text, count) for text, count in counts.items() if text]
        if runtime.task_named(group["task_name"]) is None:
            group["obstacles"] = [(NO_SUCH_TASK, group["count"])]
    return sum(counts.total() for counts in found.values())
