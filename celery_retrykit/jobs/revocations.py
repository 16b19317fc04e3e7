"""Revocations that outlive the workers that heard them."""

from collections.abc import Sequence

from celery.app.task import Context

from celery_retrykit.jobs import rows
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import ResultToReport
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Revoked


def remember(runtime: Runtime, task_id: str, seconds: float) -> None:
    runtime.facts.note(Revoked(task_id), seconds=seconds)


def revoked(runtime: Runtime, task_ids: Sequence[str]) -> set[str]:
    return {fact.subject for fact in runtime.facts.known(map(Revoked, task_ids))}


def end(runtime: Runtime, envelope: Envelope) -> None:
    """Show a parked job as revoked."""
    rows.reopen(runtime, envelope)
    request = Context(envelope.headers, **envelope.properties)
    try:
        runtime.app.backend.mark_as_revoked(envelope.task_id, "revoked", request, not request.ignore_result)
    except Exception as error:
        warn_rarely("Cannot store the state of a revoked job; the worker that gets its notice will", error)


def is_notice(header: Header) -> bool:
    return isinstance(header.work, ResultToReport) and header.work.report.is_revoked
