"""Leaving a trace of what a person has done."""

import time
from dataclasses import replace

from celery_retrykit.log import logger
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.activity import Action
from celery_retrykit.text import one_line


def note(runtime: Runtime, by: str, verb: str, subject: str, detail: str = "", ref: str = "") -> None:
    """Add to the log of actions. This never raises, since the action has been done by now."""
    by, subject, detail = one_line(by, 255), one_line(subject, 600), one_line(detail, 2000)
    mask = runtime.settings.redactor().text
    logger.info("%s %s %s%s", by or "Code", verb, mask(subject), detail and f": {mask(detail)}")
    seal = runtime.scope.keyring.seal
    try:
        if runtime.activity:
            runtime.activity.add(
                Action(at=time.time(), by=by, verb=verb, subject=seal(subject), detail=seal(detail), ref=ref)
            )
    except Exception as error:
        report_failure("Cannot store an action under Activity; the action itself was done", error)


def latest(runtime: Runtime, ref: str | None, limit: int = 20, before: float | None = None) -> list[Action]:
    found = runtime.activity.latest(limit, ref, before) if runtime.activity else []
    mask, open_ = runtime.settings.redactor().text, runtime.scope.keyring.open
    return [
        replace(each, subject=mask(open_(each.subject)), detail=mask(open_(each.detail))) for each in found
    ]


def by_whom(by: str | None) -> str:
    return f"by {by}" if by else "from code"
