"""A short seeded run of `make chaos`."""

import re
import subprocess
import sys

import pytest

from tests.support.needs import program
from tests.support.site import ROOT

pytestmark = pytest.mark.timeout(600)


def chaos(*options):
    for name in ("redis-server", "postgres"):
        program(name)
    return subprocess.run(
        [sys.executable, "-m", "tests.chaos", "--jobs", "600", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_no_job_is_lost(broker):
    program(f"{broker}-server")
    run = chaos("--broker", broker)
    assert (run.returncode, "lost: 0" in run.stdout) == (0, True), run.stdout + run.stderr


@pytest.mark.parametrize(
    ("safeguard", "fault", "finding"),
    [
        ("late-ack", "kill a worker", "lost"),
        ("own-queue", "restart the database", "ran too often"),
        ("outbox", "kill a producer", "lost"),
    ],
)
def test_it_notices_when_a_safeguard_is_off(safeguard, fault, finding):
    run = chaos("--broker", "redis", "--without", safeguard, "--fault", fault, "--patience", "12")
    assert (run.returncode, bool(re.search(f"{finding}: [1-9]", run.stdout))) == (1, True), run.stderr
