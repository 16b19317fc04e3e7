"""The marks of erased jobs, so that no copy that is still on its way is stored."""

import hashlib

from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.runtime import Runtime

#: The seconds for which a copy is known.
_KEPT_FOR = 30 * 86400.0


def marks_of(envelope: Envelope) -> list[str]:
    """A copy of a job's first message has no job id. Its task id alone would not do, since others may reuse that."""
    copy = hashlib.sha256(envelope.task_id.encode(errors="replace") + b" " + envelope.body).hexdigest()[:32]
    return [f"erased:{envelope.header().job}", f"erased:{copy}"]


def mark(runtime: Runtime, job_id: str, envelope: Envelope | None) -> None:
    """Both beside the rows and beside the revocations, since a job that needs one must not wait for the other."""
    for counters in filter(None, {runtime.counters, runtime.database.counters if runtime.database else None}):
        counters.put(list({f"erased:{job_id}", *(marks_of(envelope) if envelope else ())}), 1, _KEPT_FOR)


def is_erased(runtime: Runtime, envelope: Envelope) -> bool:
    counters = runtime.database.counters if runtime.database else runtime.counters
    return bool(counters and counters.present(marks_of(envelope)))


def emptied(envelope: Envelope) -> Envelope:
    """Enough of it to tell its result and its chord that it is over."""
    old = envelope.header()
    header = Header(job=old.job, task=old.task, generation=old.generation, is_plain=old.is_plain)
    envelope = envelope.with_headers(header)
    return envelope.with_arguments((), {}) if envelope.is_safe_to_open else envelope
