"""The header that marks a message as tracked, and puts the messages of one job in order.

Its number is the time in microseconds at which the message was made, or one more than that of the job's previous
message if that is larger. So a wrong clock cannot put two messages of a job in the wrong order.
"""

import re
import time
from collections.abc import Mapping
from typing import Any

from celery import Celery

from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import HEADER
from celery_retrykit.messages.routes import leads_to_several

SEQUENCE_HEADER = "retrykit_sequence"
#: The version of the format, the number, and whether the job's policy lets it run again after a crash.
_FORM = re.compile(r"1:(\d{1,17}):(repeat|once)")


def sequence_of(headers: Mapping[str, Any]) -> int:
    """Zero for a message that is not tracked."""
    found = _FORM.fullmatch(str(headers.get(SEQUENCE_HEADER)))
    return int(found[1]) if found else 0


def may_repeat(envelope: Envelope) -> bool:
    return str(envelope.headers.get(SEQUENCE_HEADER)).endswith(":repeat")


def sequence_after(previous: int) -> int:
    return max(previous + 1, int(time.time() * 1e6))


def as_header(sequence: int, may_repeat: bool) -> dict[str, Any]:
    return {SEQUENCE_HEADER: f"1:{sequence}:{'repeat' if may_repeat else 'once'}"}


def as_next(envelope: Envelope) -> Envelope:
    """A new message of the same job. One that is not tracked stays so."""
    if not (sequence := sequence_of(envelope.headers)):
        return envelope
    return envelope.with_headers(**as_header(sequence_after(sequence), may_repeat(envelope)))


def is_a_copy(app: Celery, envelope: Envelope) -> bool:
    """For a message that a worker has had: whether other queues may have got its job too. They share one record."""
    # Most have no such field, and reading a header takes time.
    if '"sent_as"' not in str(envelope.headers.get(HEADER)):
        return False
    return bool((sent_as := envelope.header().sent_as) and leads_to_several(app, sent_as))


def untracked(envelope: Envelope) -> Envelope:
    """For a message that only reports on its job, and so says nothing about where the job is."""
    return envelope.with_headers(**{SEQUENCE_HEADER: None}) if sequence_of(envelope.headers) else envelope
