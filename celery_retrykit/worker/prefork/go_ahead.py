"""A prefork child waits here until the main process has marked its job and acknowledged the message.

Only the main process can acknowledge, and only once a child has accepted a job is it certain that the job is about to
begin. Each child listens on a datagram socket that is named after its worker and its process id.
"""

import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache

#: A spawned child inherits nothing else.
_WORKER = "RETRYKIT_WORKER"
#: The main process does not answer while it connects to the broker again.
_PATIENCE = 15.0


class NotBegun(Exception):
    """To the main process: the body did not run, because its go-ahead was refused or came too late."""


def prepare_worker(number: int) -> None:
    os.environ[_WORKER] = str(number)


def prepare_child() -> None:
    """Before it accepts a job."""
    if _WORKER in os.environ:
        _listener(os.getpid())


def answer(pid: int, token: str, key: str) -> bool:
    """Give a child the key of its job's mark, or an empty one if the job must not run. False if the child is gone."""
    try:
        _sender().sendto(f"{token} {key}".encode(), _address(pid))
    except OSError:
        return False
    return True


def wait(token: str) -> str:
    """The key that `answer` gives. Empty if there is none in time."""
    listener, deadline = _listener(os.getpid()), time.monotonic() + _PATIENCE
    with suppress(TimeoutError):
        while time.monotonic() < deadline:
            answered, _, key = listener.recv(256).decode(errors="replace").partition(" ")
            if answered == token:  # any other came too late for an earlier job
                return key
    return ""


@cache
def _listener(pid: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(_address(pid))
    listener.settimeout(_PATIENCE)
    return listener


@cache
def _sender() -> socket.socket:
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.setblocking(False)
    return sender


def _address(pid: int) -> str:
    """Linux has names that need no file, and so no folder that can be written to."""
    name = f"retrykit-{os.environ[_WORKER]}-{pid}"
    return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
