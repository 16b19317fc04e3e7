"""Telling a paced requeue how the first attempt of one of its jobs went."""

from contextlib import suppress

from celery_retrykit.jobs import tombstones
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.policy.http import response_behind
from celery_retrykit.runtime import Runtime


def report_first_attempt(
    runtime: Runtime, batch: str | None, error: BaseException | None, envelope: Envelope | None = None
) -> None:
    if batch is None:
        return
    outcome = "ok" if error is None else "failed"
    with suppress(Exception):
        if error and (response := response_behind(error)) and response.status == 429:
            outcome = "throttled"
    try:
        text = (
            error_line(error) if error and not (envelope and tombstones.is_erased(runtime, envelope)) else ""
        )
        runtime.batches.count_first_attempt(batch, outcome, runtime.scope.keyring.seal(text))
    except Exception as problem:
        warn_rarely("Cannot tell a requeue how its job went", problem)
