"""One RabbitMQ, PostgreSQL and MariaDB for all the processes of a test run, each started when it is first needed."""

import fcntl
import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.needs import until

_FOLDER = "RETRYKIT_TEST_SHARED"


def begin():
    os.environ[_FOLDER] = tempfile.mkdtemp(prefix="retrykit-shared-")


def server(cls):
    """A running server that no test may stop."""
    record = Path(os.environ[_FOLDER]) / f"{cls.__name__}.server"
    with open(record.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not record.exists():
            started = cls().__enter__()
            record.write_bytes(pickle.dumps((started.hand_over(), started)))
        return pickle.loads(record.read_bytes())[1]


def end():
    folder = Path(os.environ.pop(_FOLDER))
    for record in folder.glob("*.server"):
        pids, started = pickle.loads(record.read_bytes())
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                process.send_signal(started.stop_signal)
                until(lambda process=process: process.status() == psutil.STATUS_ZOMBIE, 60)
        shutil.rmtree(started.folder, ignore_errors=True)
    shutil.rmtree(folder)
