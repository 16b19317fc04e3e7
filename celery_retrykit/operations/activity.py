"""Leaving a trace of what a person has done."""

import time
from dataclasses import replace

from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.activity import Action
from celery_retrykit.text import explained, one_line


def note(runtime: Runtime, by: str, verb: str, subject: str, detail: str = "", ref: str = "") -> None:
    """It is done by now, so this never raises."""
    by, subject, detail = one_line(by, 255), one_line(subject, 600), one_line(detail, 2000)
    logger.info("%s %s %s%s", by or "Code", verb, subject, detail and f": {detail}")
    seal = runtime.scope.keyring.seal
    try:
        if runtime.activity:
            runtime.activity.add(
                Action(at=time.time(), by=by, verb=verb, subject=seal(subject), detail=seal(detail), ref=ref)
            )
    except Exception as error:
        warn_rarely("Cannot add to the log of actions", error)


def latest(runtime: Runtime, ref: str | None, limit: int = 20, before: float | None = None) -> list[Action]:
    found, open_ = (
        runtime.activity.latest(limit, ref, before) if runtime.activity else [],
        runtime.scope.keyring.open,
    )
    return [
        replace(each, subject=explained(open_(each.subject)), detail=explained(open_(each.detail)))
        for each in found
    ]


def by_whom(by: str | None) -> str:
    return f"by {by}" if by else "from code"
