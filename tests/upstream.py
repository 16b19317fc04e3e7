"""Celery's own integration tests of tasks and canvas, with and without PROTECT. They come from its source distribution.

It exits with 1 if a test fails under PROTECT that passes without it.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import celery

from tests.support import servers

FILES = ["t/integration/test_tasks.py", "t/integration/test_canvas.py"]


def outcomes(archive, folder, settings):
    """Each test's outcome by its name, and the rows that the run has left."""
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    (root,) = folder.iterdir()
    (root / "integration-tests-config.json").write_text(json.dumps({"retrykit": settings}))
    with servers.Redis() as redis, open(folder / "log", "w") as log:
        env = {
            "TEST_BROKER": redis.url,
            "TEST_BACKEND": redis.url,
            "REDIS_HOST": "127.0.0.1",
            "REDIS_PORT": str(redis.port),
        }
        options = ["-p", "no:django", "-p", "celery.contrib.pytest", "--junitxml", "report.xml"]
        command = [sys.executable, "-m", "pytest", *options, *FILES, *sys.argv[1:]]
        subprocess.run(
            command, cwd=root, env=os.environ | env | {"C_FORCE_ROOT": "1"}, stdout=log, stderr=log
        )
        rows = sum(redis.client.zcard(key) for key in redis.client.keys("retrykit:*:failed:by-task-id"))
    found = {}
    for case in ElementTree.parse(root / "report.xml").iter("testcase"):
        marks = {part.tag for part in case}
        outcome = "failed" if marks & {"failure", "error"} else "skipped" if "skipped" in marks else "passed"
        found[f"{case.get('classname')}::{case.get('name')}"] = outcome
    return found, rows


def main():
    folder = Path(tempfile.mkdtemp(prefix="retrykit-upstream-"))
    wanted = ["--no-deps", "--no-binary", "celery", f"celery=={celery.__version__}"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder, *wanted], check=True)
    (archive,) = folder.iterdir()
    runs = {"stock": {}, "protected": {"PROTECT": True}}
    with ThreadPoolExecutor() as pool:
        results = dict(
            zip(runs, pool.map(lambda name: outcomes(archive, folder / name, runs[name]), runs), strict=True)
        )
    for name, (found, rows) in results.items():
        print(f"{name}: {dict(Counter(found.values()))}, {rows} rows; its log is {folder / name / 'log'}")
    (stock, _), (protected, rows) = results.values()
    worse = [
        name for name, outcome in stock.items() if outcome == "passed" and protected.get(name) != "passed"
    ]
    print(*[f"Only under PROTECT: {name}" for name in worse], sep="\n")
    return bool(worse) or not rows


if __name__ == "__main__":
    sys.exit(main())
