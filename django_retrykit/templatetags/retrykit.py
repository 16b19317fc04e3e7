from datetime import UTC, datetime

from django import template
from django.utils import timezone
from django.utils.html import format_html

from celery_retrykit.jobs.describing import preview_text
from celery_retrykit.policy.durations import from_now
from celery_retrykit.settings import get_settings
from celery_retrykit.text import count_of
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
def arguments(preview: str | None) -> str:
    return preview_text(preview, get_settings().redactor())


@register.filter
def masked(text: str) -> str:
    """Settings may name more secrets now than when the text was stored."""
    return get_settings().redactor().text(text)


@register.filter
def count(number: int, thing: str = "job") -> str:
    return count_of(number, thing)


@register.filter
def class_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]
