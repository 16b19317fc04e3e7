"""Telling a paced requeue how one of its jobs has fared: at its end, at a 429, or once its failures go on."""

from contextlib import suppress

from celery_retrykit.jobs import tombstones
from celery_retrykit.log import error_line
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.http import response_behind
from celery_retrykit.runtime import Runtime

#: A job that has failed this many attempts reports that, without waiting for its end.
_GOES_ON = 3


def is_too_early(error: BaseException | None, attempt: int) -> bool:
    """For a job that is to be retried. It may well succeed, and then its failure must not have paused the batch."""
    return attempt < _GOES_ON and not _is_throttled(error)


def _is_throttled(error: BaseException | None) -> bool:
    with suppress(Exception):
        return bool(error and (response := response_behind(error)) and response.status == 429)
    return False


def report_to_batch(
    runtime: Runtime, batch: str | None, error: BaseException | None, envelope: Envelope | None = None
) -> None:
    if batch is None:
        return
    outcome = "ok" if error is None else "throttled" if _is_throttled(error) else "failed"
    try:
        text = (
            error_line(error) if error and not (envelope and tombstones.is_erased(runtime, envelope)) else ""
        )
        runtime.batches.count_report(batch, outcome, runtime.scope.keyring.seal(text))
    except Exception as problem:  # it must not change the job's outcome
        report_failure("Cannot tell a paced requeue how its job went, so it may send more slowly", problem)
