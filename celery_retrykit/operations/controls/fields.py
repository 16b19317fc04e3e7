"""What a pause and an override share: who set it, why, and until when."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery_retrykit.operations.activity import by_whom
from celery_retrykit.policy.durations import LONGEST, to_seconds
from celery_retrykit.policy.errors import PolicyError, blame, brief
from celery_retrykit.settings import django_settings
from celery_retrykit.stores.control_cache import MOST_CONTROLS, Control, Override, Pause
from celery_retrykit.text import one_line

_NO_END = re.compile(r"for ?ever|never|(resum|clear|end)ed|someone ends it", re.IGNORECASE)


def control_fields(until: object, reason: str, by: str) -> dict[str, Any]:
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
        end = until.timestamp() if 1970 < until.year < 9999 else math.inf if until.year > 1970 else 0
        if end > time.time() + LONGEST:
            raise PolicyError(
                f"{until} is more than ten years away. Give no end, and it lasts until someone ends it."
            )
    else:
        end = time.time() + to_seconds(until)
    if end <= time.time():
        raise PolicyError(f"{until} is over already. Give a later time, or a duration such as '6h'.")
    return end


def typed_until(typed: str) -> str:
    """An `until` from a form or a command, without the words around it. It is empty if there is no end."""
    plain = re.sub(r"^(for|until) +(?!ever)", "", " ".join(typed.split()), flags=re.IGNORECASE)
    return "" if _NO_END.fullmatch(plain) else plain


def warnings_about(until: str | None) -> list[str]:
    """A 6 is as likely to mean hours as seconds."""
    is_bare = until and until.replace(".", "").isdigit()
    return (
        [f"{until} is taken as seconds. For minutes or hours, write {until}m or {until}h."] if is_bare else []
    )


def as_typed(control: Control) -> str:
    """Its end, as a form shows it and takes it back."""
    return f"{end:%Y-%m-%d %H:%M:%S} +00:00" if (end := control.ends_at) else ""


def in_words_until(control: Control) -> str:
    return f"until {as_typed(control) or 'someone ends it'}"


def in_words_replaced(old: Pause | Override) -> str:
    reason = f" Its reason was: {old.reason}" if old.reason else ""
    return f"It replaces the {old.kind} that was set {by_whom(old.by)}, {in_words_until(old)}.{reason}"


def check_room(stored: Sequence[Control], new: Control) -> None:
    if len([each for each in stored if each.id != new.id]) >= MOST_CONTROLS:
        raise PolicyError(f"There can be {MOST_CONTROLS} at a time. End some first.")
