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
    path = folder() / key
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def count(key):
    path = folder() / key
    return path.read_bytes().count(b"\n") if path.exists() else 0
