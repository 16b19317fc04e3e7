"""Stopping a requeued job that a person has discarded.

Each attempt of a requeued job marks its row. So a discard either comes first and stops the job, or finds the mark
and can say that a run is under way. While the failure store is down, the job runs.
"""

import time
from dataclasses import replace

from celery_retrykit.jobs import rows, unique_keys
from celery_retrykit.log import logger
from celery_retrykit.messages.header import Header
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import ROW_FORMAT, Row, Status


def may_begin(runtime: Runtime, header: Header) -> bool:
    return _goes_on(runtime, header, time.time())


def may_retry(runtime: Runtime, header: Header) -> bool:
    """Whether the job may be retried. The last attempt in `header` is the one that has just failed."""
    return _goes_on(runtime, header, None)


def _goes_on(runtime: Runtime, header: Header, running_since: float | None) -> bool:
    is_discarded = False

    def step(row: Row) -> Row | None:
        nonlocal is_discarded
        is_discarded = row.status == Status.DISCARDED and row.generation >= header.generation
        if (
            row.generation != header.generation
            or row.format_version > ROW_FORMAT
            or row.reason == Reason.ERASED
        ):
            return None
        if not is_discarded:
            return replace(row, running_since=running_since) if row.status == Status.REQUEUED else None
        if running_since is None and (last := header.history[-1:]):
            details = {"error_type": last[0].error_type, "message": last[0].message}
            return rows.with_events(
                row, rows.event(rows.LATE_END, outcome="failed", **details), running_since=None
            )
        return rows.with_events(row, rows.event("stopped"), running_since=None)

    try:
        if runtime.failures:
            rows.change(runtime.failures, header.job, step)
        if is_discarded:
            logger.info("The job %s has been discarded, and does not run again", header.job)
            unique_keys.free(runtime, header)
    except Exception as error:  # it must not keep the job from running
        report_failure("Cannot see whether a requeued job has been discarded", error)
    return not is_discarded
