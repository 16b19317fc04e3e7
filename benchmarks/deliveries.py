"""Imported by a worker, it lists each message that the worker receives, in a file of that worker's own."""

import os
from functools import cache
from typing import Any, TextIO

from celery import signals

from tests.support import ledger


@cache
def _file() -> TextIO:
    return open(ledger.folder() / f"{os.getpid()}.deliveries", "a", buffering=1)


@signals.task_received.connect
def note(request: Any, **_: Any) -> None:
    print(request.id, file=_file())
