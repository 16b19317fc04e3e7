from datetime import UTC, datetime

from django import template
from django.utils import timezone
from django.utils.html import format_html

from celery_retrykit.policy.durations import from_now
from django_retrykit.stores.failures import from_database

register = template.Library()


@register.filter
def moment(when: datetime | float) -> str:
    """Such as '3 min ago', with the exact time a hover away."""
    when = from_database(when) if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)
    exact, words = f"{timezone.localtime(when):%Y-%m-%d %H:%M:%S %Z}", from_now(when, datetime.now(UTC))
    return format_html('<time datetime="{}" title="{}">{}</time>', when.isoformat(), exact, words)


@register.filter
def class_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]
