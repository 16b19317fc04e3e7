"""A step's result and a loop's place, as they are stored."""

from typing import Any

from kombu.utils import json

from celery_retrykit.capture import message_of
from celery_retrykit.policy.resuming import StepError

#: In bytes of JSON.
RESULT_LIMIT, PLACE_LIMIT = 256 * 1024, 4 * 1024


def dump(value: object, what: str, limit: int) -> str:
    """`what` names the value in an error."""
    try:
        text: str = json.dumps(value, separators=(",", ":"))
        json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise StepError(f"{what} cannot be stored as JSON: {message_of(error, 200)}") from error
    if len(text) > limit:
        raise StepError(
            f"{what} takes {len(text):,} bytes, and the limit is {limit:,} ({limit // 1024} KiB). "
            "Keep a large value elsewhere, and return its key."
        )
    return text


def load(text: str) -> Any:
    return json.loads(text)
