"""Leaving a trace of what a person has done."""

import time

from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.activity import Action
from celery_retrykit.text import one_line


def note(runtime: Runtime, by: str, verb: str, subject: str, detail: str = "", ref: str = "") -> None:
    """It is done by now, so this never raises."""
    by, subject, detail = one_line(by, 255), one_line(subject, 600), one_line(detail, 2000)
    logger.info("%s %s %s%s", by or "Code", verb, subject, detail and f": {detail}")
    try:
        if runtime.activity:
            runtime.activity.add(
                Action(at=time.time(), by=by, verb=verb, subject=subject, detail=detail, ref=ref)
            )
    except Exception as error:
        warn_rarely("Cannot add to the log of actions", error)


def latest(runtime: Runtime, ref: str, limit: int = 20) -> list[Action]:
    return runtime.activity.latest(limit, ref) if runtime.activity else []


def by_whom(by: str | None) -> str:
    return f"by {by}" if by else "from code"
