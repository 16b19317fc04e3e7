"""The tests on each supported version, broker and pool. Each cell has its own environment, in .venv-matrix."""

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.needs import ENVIRONMENTS, from_conda_forge

ROOT = Path(__file__).parents[1]

# What no version of a dependency changes, and the main suite has run.
LEFT_OUT = [
    "--ignore=tests/shipping/test_installed.py",
    "--ignore=tests/shipping/test_demo.py",
    "--ignore=tests/shipping/test_types.py",
    "--ignore=tests/policy/test_sdks.py",
    "--ignore=tests/worker/test_chaos.py",
    "--deselect=tests/admin/test_incident.py::test_flood",
]
# CI has about five minutes for a cell. These are the tests of tests/worker that a version of Celery can break.
WORKERS = (
    "(test_at_most_once or test_shutdown or test_deploys or test_liveness or test_crashes or test_escapes"
    " or test_protected or test_as_stock or test_private_parts or test_redis.py or test_main_job"
    " or test_canvases or test_async_bodies or (test_recording and postgresql))"
    " and not (quorum or mariadb or sqs or sentinel or cluster)"
)
#: For a Celery between two that get the longer runs. These tests touch its private parts, and Redis's scripts.
PATCHES = (
    "(test_shutdown or test_private_parts or test_as_stock or test_redis.py or test_canvases)"
    " and not (quorum or mariadb or sqs or sentinel or cluster)"
)
ON_RABBITMQ = (
    "not slow or test_django_tasks or test_migrations"
    " or (rabbitmq or quorum or delayed) and not (test_outages or test_sick_servers or rabbitmq_4)"
)
ON_A_POOL = [
    "tests/worker/test_protected.py",
    "tests/worker/test_main_job.py",
    "tests/waiting/test_waiting.py",
    "tests/tracking/test_lost_jobs.py",
]


@dataclass(frozen=True)
class Cell:
    python: str
    celery: str
    django: str
    redis: str = "redis-server"
    pool: str = "prefork"
    more: tuple[str, ...] = ()
    #: A major version from conda-forge, in place of the installed one.
    rabbitmq: str = ""
    #: The tests that `--short` runs, as for pytest's -k.
    short: str = field(default=WORKERS, repr=False)


# The main suite has run this Celery already, so the short run is for Python, Django and RabbitMQ.
NEWEST = Cell("3.14", "5.7", "6.1", rabbitmq="4", short=ON_RABBITMQ)
CELLS = {
    "oldest": Cell(
        "3.11",
        "5.5",
        "5.2",
        more=("pydantic==2.7.*", "prometheus-client==0.20.*", "redis==5.2.*"),
        short=f"not (slow or mariadb or postgresql) or {WORKERS}",
    ),
    "middle": Cell("3.12", "5.6", "6.0", redis="valkey-server", more=("redis==7.4.*",), short=PATCHES),
    "newest": NEWEST,
    **{pool: replace(NEWEST, pool=pool) for pool in ("threads", "solo", "gevent")},
}


def find(program, package):
    """An installed program, or conda-forge's build of it."""
    path = shutil.which(program)
    if path and subprocess.run([path, "--version"], capture_output=True).returncode == 0:
        return path
    return str(from_conda_forge(program, package) / program)


def install(cell):
    """Make the cell's environment, and return its Python."""
    venv = ENVIRONMENTS / f"py{cell.python}-celery{cell.celery}-django{cell.django}"
    python = venv / "bin/python"
    if not python.exists():
        base = find(f"python{cell.python}", f"python={cell.python}")
        subprocess.run([base, "-m", "venv", "--without-pip", venv], check=True)
    pins = [f"celery=={cell.celery}.*", f"kombu=={cell.celery}.*", f"Django=={cell.django}.*", *cell.more]
    groups = ["--group", "tools", *["--group", "beat"] * (cell.django < "6.1")]
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q"]
    subprocess.run([*pip, "-e", ".[django,prometheus]", *groups, *pins], cwd=ROOT, check=True)
    subprocess.run([*pip, "--no-deps", "--group", "older"], cwd=ROOT, check=True)
    return python


def run(cell, only):
    python = install(cell)
    env = os.environ | {
        "RETRYKIT_TEST_REDIS": find(cell.redis, cell.redis),
        "RETRYKIT_TEST_RABBITMQ": cell.rabbitmq,
        "RETRYKIT_TEST_POOL": cell.pool,
    }
    tests = LEFT_OUT if cell.pool == "prefork" else ON_A_POOL
    if cell.django >= "6.1":
        tests = [*tests, "--deselect=tests/worker/test_neighbours.py::test_django_celery_beat_and_results"]
    command = [python, "-m", "pytest", "-q", "-n", "4", "--dist", "loadfile", *tests, "-k", only]
    return subprocess.run(command, cwd=ROOT, env=env).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The cells: {', '.join(CELLS)}.")
    parser.add_argument("cells", nargs="*")
    parser.add_argument("-k", default="", help="only the tests that match, as in pytest")
    parser.add_argument("--short", action="store_true", help="as in CI")
    arguments = parser.parse_args()
    passed = {}
    for name in arguments.cells or CELLS:
        cell = CELLS[name]
        print(f"\n== {name}: {cell}", flush=True)
        passed[name] = run(cell, cell.short if arguments.short else arguments.k)
    print(*(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items()), sep="\n")
    sys.exit(not all(passed.values()))
