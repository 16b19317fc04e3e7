"""The tests on each supported version, broker and pool. Each cell has its own environment, in .venv-matrix."""

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOME = ROOT / ".venv-matrix"

# What no version of a dependency changes, and the main suite has run.
LEFT_OUT = [
    "--ignore=tests/shipping/test_installed.py",
    "--ignore=tests/shipping/test_demo.py",
    "--ignore=tests/shipping/test_types.py",
    "--ignore=tests/policy/test_sdks.py",
    "--ignore=tests/worker/test_chaos.py",
    "--deselect=tests/admin/test_incident.py::test_flood",
]
# What CI has no time to run three times. The quick tests of those folders stay.
SHORT = "not (slow and (admin or steering or privacy)) and not (quorum or mariadb or outbox_on_each)"
SHORT += " and not (test_main_job and (sqs or sentinel or cluster))"
ON_A_POOL = [
    "tests/worker/test_protected.py",
    "tests/worker/test_main_job.py",
    "tests/worker/test_waiting.py",
]


@dataclass(frozen=True)
class Cell:
    python: str
    celery: str
    django: str
    redis: str = "redis-server"
    pool: str = "prefork"
    more: tuple[str, ...] = ()


CELLS = {
    "oldest": Cell("3.11", "5.5", "5.2", more=("pydantic==2.7.*", "prometheus-client==0.20.*")),
    "middle": Cell("3.12", "5.6", "6.0", redis="valkey-server"),
    "newest": Cell("3.14", "5.7", "6.1"),
    **{pool: Cell("3.14", "5.7", "6.1", pool=pool) for pool in ("threads", "solo", "gevent")},
}


def find(program, package):
    """An installed program, or conda-forge's build of it."""
    path = shutil.which(program)
    if path and subprocess.run([path, "--version"], capture_output=True).returncode == 0:
        return path
    prefix = HOME / program
    if not (prefix / "bin" / program).exists():
        if not shutil.which("micromamba"):
            sys.exit(f"Install {program}, or micromamba to fetch it.")
        subprocess.run(
            ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", package], check=True
        )
    return str(prefix / "bin" / program)


def run(cell, options):
    venv = HOME / f"py{cell.python}-celery{cell.celery}-django{cell.django}"
    python = venv / "bin/python"
    if not python.exists():
        subprocess.run(
            [find(f"python{cell.python}", f"python={cell.python}"), "-m", "venv", venv], check=True
        )
    pins = [f"celery=={cell.celery}.*", f"Django=={cell.django}.*", *cell.more]
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "-e", ".[django,prometheus]"]
    has_beat = cell.django < "6.1"
    subprocess.run(
        [*install, "--group", "tools", *["--group", "beat"] * has_beat, *pins], cwd=ROOT, check=True
    )
    subprocess.run([*install[:-2], "--no-deps", "--group", "older"], cwd=ROOT, check=True)
    env = os.environ | {"RETRYKIT_TEST_REDIS": find(cell.redis, cell.redis), "RETRYKIT_TEST_POOL": cell.pool}
    tests = LEFT_OUT if cell.pool == "prefork" else ON_A_POOL
    if not has_beat:
        tests = [*tests, "--deselect=tests/worker/test_neighbours.py::test_django_celery_beat_and_results"]
    command = [python, "-m", "pytest", "-q", "-n", "4", "--dist", "loadfile", *tests, *options]
    return subprocess.run(command, cwd=ROOT, env=env).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The cells: {', '.join(CELLS)}.")
    parser.add_argument("cells", nargs="*")
    parser.add_argument("-k", help="only the tests that match, as in pytest")
    parser.add_argument("--short", dest="k", action="store_const", const=SHORT, help="as in CI")
    arguments = parser.parse_args()
    passed = {}
    for name in arguments.cells or CELLS:
        print(f"\n== {name}: {CELLS[name]}", flush=True)
        passed[name] = run(CELLS[name], ["-k", arguments.k] if arguments.k else [])
    print(*(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items()), sep="\n")
    sys.exit(not all(passed.values()))
