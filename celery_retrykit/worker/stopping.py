"""Whether the worker has been told to stop, as its main process and its forked children can both see."""

import mmap
from typing import Any

from celery import signals

#: One byte, which a child shares with the process that forked it.
_flag: Any = bytes(1)


def watch() -> None:
    """For the main process, before it forks."""
    global _flag
    _flag = mmap.mmap(-1, 1)
    signals.worker_shutting_down.connect(note_stop)


def note_stop(**_: Any) -> None:
    _flag[0] = 1


def is_told_to_stop() -> bool:
    return bool(_flag[0])
