"""What a test needs of the machine. Missing, it skips; under CI it fails."""

import os
import shutil
import socket
import time
from glob import glob

import pytest


def missing(what):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{what} is missing, and CI must run every test")
    pytest.skip(f"{what} is missing")


def program(*names):
    """The path of the first of these programs that is installed."""
    folders = [
        "/usr/lib/rabbitmq/bin",
        os.environ["PATH"],
        "/usr/sbin",
        *sorted(glob("/usr/lib/postgresql/*/bin")),
    ]
    for name in names:
        if path := shutil.which(name, path=os.pathsep.join(folders)):
            return path
    return missing(names[0])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, timeout=30, what=None):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {timeout} s, still not {what() if what else 'true'}"
        time.sleep(0.02)
    return value
