"""What a pause and an override share: who gave the order, why, and until when."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from celery_retrykit.policy.durations import to_seconds
from celery_retrykit.policy.errors import PolicyError, blame, brief
from celery_retrykit.settings import django_settings
from celery_retrykit.stores.orders import MOST_ORDERS, Order
from celery_retrykit.text import one_line


def order_fields(until: object, reason: str, by: str) -> dict[str, Any]:
    with blame(key="until"):
        end = None if until is None or until == "" else _end(until)
    return {
        "by": one_line(by, 255),
        "reason": text(reason, "reason", 1000),
        "since": time.time(),
        "until": end,
    }


def text(value: object, name: str, limit: int) -> str:
    if not isinstance(value, str) or len(value) > limit:
        raise PolicyError(f"{brief(value)} is not a text of up to {limit:,} characters.", name)
    return one_line(" ".join(value.split()), 4 * limit)


def _end(until: object) -> float:
    if isinstance(until, str) and re.fullmatch(r"[\d\s]*:[\d:\s]*", until):
        raise PolicyError(
            f"{brief(until)} could be a time or a duration. Write 6h, or a date and a time with its zone."
        )

    if isinstance(until, str) and "-" in until.strip()[1:]:
        with suppress(ValueError):
            until = datetime.fromisoformat(until.strip())
    if isinstance(until, datetime):
        if until.tzinfo is None and getattr(django_settings(), "USE_TZ", True):
            raise PolicyError(f"{until} has no time zone. Add one, such as +00:00, or give a duration.")
        end = until.timestamp()
    else:
        end = time.time() + to_seconds(until)
    if end <= time.time():
        raise PolicyError(f"{until} is over already. Give a later time, or a duration such as '6h'.")
    return end


def typed_until(typed: str) -> str:
    """For a form or a command, where 6 is as likely to mean hours as seconds."""
    if typed.strip().replace(".", "").isdigit():
        raise PolicyError(f"{brief(typed)} needs a unit, such as 30m or 6h.", "until")
    return typed.strip()


def in_words_until(order: Order) -> str:
    if order.until is None:
        return "until someone ends it"
    return f"until {datetime.fromtimestamp(order.until, UTC):%Y-%m-%d %H:%M:%S} +00:00"


def check_room(stored: Sequence[Order], new: Order) -> None:
    if len([each for each in stored if each.id != new.id]) >= MOST_ORDERS:
        raise PolicyError(f"There can be {MOST_ORDERS} at a time. End some first.")
