from datetime import UTC, datetime

from django import template
from django.utils import timezone
from django.utils.html import format_html

from celery_retrykit.jobs.describing import preview_text
from celery_retrykit.operations.arguments import redactor_for, redactor_for_parked
from celery_retrykit.operations.search.found_jobs import FoundJob
from celery_retrykit.policy.durations import from_now
from celery_retrykit.redaction import Redactor
from celery_retrykit.runtime import get_runtime
from celery_retrykit.settings import get_settings
from celery_retrykit.stores.parking import Parked
from celery_retrykit.text import count_of
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import from_database

register = template.Library()


def _local(when: datetime | float) -> datetime:
    return timezone.localtime(
        from_database(when) if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)
    )


@register.filter
def clock(when: datetime | float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    """Every time on a page is in the one zone, whatever USE_TZ says."""
    return format(_local(when), form)


@register.filter
def moment(when: datetime | float) -> str:
    """Such as '3 min ago', with the exact time a hover away."""
    words = from_now(_local(when), datetime.now(UTC))
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', _local(when).isoformat(), clock(when), words
    )


@register.filter
def arguments(job: FailedJob | Parked) -> str:
    if isinstance(job, FailedJob):
        return preview_text(job.preview, _redactor(job))
    return preview_text(job.about.preview if job.about else None, _redactor(job))


@register.filter
def masked(text: str | None, job: FailedJob | Parked | None = None) -> str:
    """Mask a stored text again, since settings may name more secrets now than when it was stored."""
    return (_redactor(job) if job else get_settings().redactor()).text(text or "")


@register.filter
def part(job: FoundJob) -> str:
    return job.redactor.text(job.about.part)


def _redactor(job: FailedJob | Parked) -> Redactor:
    runtime = get_runtime()
    if isinstance(job, Parked):
        return redactor_for_parked(runtime, job)
    if "_redactor" not in vars(job):
        vars(job)["_redactor"] = redactor_for(runtime, job)
    found: Redactor = vars(job)["_redactor"]
    return found


@register.filter
def count(number: int, thing: str = "job") -> str:
    return count_of(number, thing)


@register.filter
def class_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]
