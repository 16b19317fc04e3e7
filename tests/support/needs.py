"""What a test needs of the machine. Missing, it skips; under CI it fails."""

import fcntl
import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from glob import glob
from pathlib import Path

import pytest

#: The environments of the matrix, and the programs that come from conda-forge.
ENVIRONMENTS = Path(__file__).parents[2] / ".venv-matrix"
_reserved = []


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


def from_conda_forge(name, package):
    """The folder with the package's programs. It is installed when it is first needed."""
    ENVIRONMENTS.mkdir(exist_ok=True)
    prefix = ENVIRONMENTS.resolve() / name
    with open(ENVIRONMENTS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin").exists():
            create = [program("micromamba"), "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", package]
            subprocess.run(create, check=True)
    return prefix / "bin"


def free_port():
    """A port that stays free while its server is stopped.

    The system gives higher ports to outgoing connections. A socket that is held to the end of this process keeps the
    other processes of the tests from choosing the same one.
    """
    for port in random.SystemRandom().sample(range(10_000, 32_768), 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            _reserved.append(claim := socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def until(condition, timeout=30, what=None):
    """Wait for `condition()` to be true, and return its value.

    `timeout` is in the seconds of a machine that keeps up. With three processes in line for each core, it lasts
    three times as long.
    """
    waited, last = 0.0, time.monotonic()
    while not (value := condition()):
        waited += ((now := time.monotonic()) - last) / max(os.getloadavg()[0] / os.cpu_count(), 1)
        last = now
        assert waited < timeout, f"after {timeout} s, still not {what() if what else 'true'}"
        time.sleep(0.02)
    return value
