"""The marks of erased jobs, so that no copy that is still on its way is stored."""

import hashlib

from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Erased, Facts


def marks_of(envelope: Envelope) -> list[Erased]:
    """A job's first message has no job id, so it is known by its task id and body. Others may reuse the id alone."""
    copy = hashlib.sha256(envelope.task_id.encode(errors="replace") + b" " + envelope.body).hexdigest()[:32]
    return [Erased(envelope.header().job), Erased(copy)]


def mark(runtime: Runtime, job_id: str, envelope: Envelope | None) -> None:
    """The marks go both beside the rows and beside the revocations, so that reading either needs only one server."""
    for store in {runtime.facts.store, _beside_the_rows(runtime).store}:
        Facts(store).note(Erased(job_id), *(marks_of(envelope) if envelope else ()))


def is_erased(runtime: Runtime, envelope: Envelope) -> bool:
    return bool(_beside_the_rows(runtime).known(marks_of(envelope)))


def _beside_the_rows(runtime: Runtime) -> Facts:
    return Facts(runtime.database.facts) if runtime.database else runtime.facts


def emptied(envelope: Envelope) -> Envelope:
    """The message without the job's data. It keeps what is needed to tell its result and its chord that it is over."""
    old = envelope.header()
    header = Header(job=old.job, task=old.task, generation=old.generation, is_plain=old.is_plain)
    envelope = envelope.with_headers(header)
    return envelope.with_arguments((), {}) if envelope.is_safe_to_open else envelope
