"""What the tasks did, kept in files so that it does not depend on what is being tested."""

import json
import os
import time
from pathlib import Path


def folder():
    return Path(os.environ["RETRYKIT_TEST_LEDGER"])


def write(key, **facts):
    with open(folder() / key, "a") as file:
        file.write(json.dumps({"at": time.time(), "pid": os.getpid(), **facts}, default=repr) + "\n")


def read(key):
    return read_from(key, 0)[0]


def read_from(key, start):
    """The whole lines after that many bytes, and where they end."""
    if not (path := folder() / key).exists():
        return [], start
    with open(path, "rb") as file:
        file.seek(start)
        lines = file.read().split(b"\n")[:-1]
    return list(map(json.loads, lines)), start + sum(map(len, lines)) + len(lines)


def count(key):
    path = folder() / key
    return path.read_bytes().count(b"\n") if path.exists() else 0
