"""Celery's own integration tests of tasks and canvas, from its source distribution.

They run three times: with stock Celery, under PROTECT, and with their tasks made RetryTasks. It exits with 1 if a
test that passes with stock Celery fails in another run.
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
#: Each run's settings, and the class of its tasks. The tests expect an error to be retried only if the task asks.
RUNS = {
    "stock": ({}, None),
    "protected": ({"PROTECT": True}, None),
    "RetryTask": ({"POLICIES": {"default": {"retry_on": []}}}, "celery_retrykit:RetryTask"),
}
#: Where the manual says that a RetryTask differs. A job that expires gets a row and fails, and Celery revokes it.
DIFFERS = {("RetryTask", "t.integration.test_tasks.test_tasks::test_expired")}
FIXTURE = """

@pytest.fixture(scope="session")
def celery_parameters():
    return {{"task_cls": {!r}}}
"""


def outcomes(archive, folder, settings, task_class):
    """Each test's outcome by its name, and the rows that the run has left."""
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    (root,) = folder.iterdir()
    (root / "integration-tests-config.json").write_text(json.dumps({"retrykit": settings}))
    with open(root / "t/integration/conftest.py", "a") as fixtures:
        fixtures.write(FIXTURE.format(task_class))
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
    with ThreadPoolExecutor() as pool:
        each_run = pool.map(lambda name: outcomes(archive, folder / name, *RUNS[name]), RUNS)
        results = dict(zip(RUNS, each_run, strict=True))
    for name, (found, rows) in results.items():
        print(f"{name}: {dict(Counter(found.values()))}, {rows} rows; its log is {folder / name / 'log'}")
    stock, _ = results.pop("stock")
    worse = [
        f"Passes with stock Celery, but not in the run {run}: {name}"
        for run, (found, _) in results.items()
        for name, outcome in stock.items()
        if outcome == "passed" and found.get(name) != "passed" and (run, name) not in DIFFERS
    ]
    print(*worse, sep="\n")
    return bool(worse) or not all(rows for _, rows in results.values())


if __name__ == "__main__":
    sys.exit(main())
