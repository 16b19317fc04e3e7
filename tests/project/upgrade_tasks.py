"""Tasks that every release can run. Each job is named by its task id, and notes which release ran it."""

import time
from pathlib import Path

from celery import shared_task

import celery_retrykit
from celery_retrykit import GiveUp, RetryTask, Snooze
from tests.support import ledger

#: The folder of the retrykit that this process has imported.
SOURCE = str(Path(celery_retrykit.__file__).parents[1])


def body(self, first, group=None):
    """`first` is what the job's first run does. Every later run succeeds."""
    name = self.request.id
    step = "ok" if ledger.count(name) else first
    ledger.write(name, step=step, source=SOURCE)
    if step == "fail":
        raise OSError("down")
    if step == "give up":
        raise GiveUp("for good")
    if step == "snooze":
        raise Snooze(1800)
    if step == "block":
        time.sleep(600)
    return name


for kind in ("plain", "breaker", "budget", "concurrency", "idempotency", "rate", "paused", "unique"):
    shared_task(name=f"upgrade.{kind}", base=RetryTask, bind=True)(body)
