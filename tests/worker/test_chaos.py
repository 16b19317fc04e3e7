"""A short seeded run of `make chaos`, without its workflows."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.needs import program
from tests.support.site import ROOT

pytestmark = pytest.mark.timeout(600)


def chaos(*options, **environment):
    for name in ("redis-server", "postgres"):
        program(name)
    return subprocess.run(
        [sys.executable, "-m", "tests.chaos", "--jobs", "600", "--workflows", "0", *options],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("broker", "rabbitmq", "parking"),
    [("redis", "", "redis"), ("rabbitmq", "", "redis"), ("quorum", "4", "database")],
    ids=["redis", "rabbitmq", "rabbitmq 4 with quorum queues"],
)
def test_no_job_is_lost(broker, rabbitmq, parking):
    program("redis-server" if broker == "redis" else "rabbitmq-server")
    run = chaos("--broker", broker, "--parking", parking, RETRYKIT_TEST_RABBITMQ=rabbitmq)
    assert (run.returncode, "lost: 0" in run.stdout) == (0, True), run.stdout + run.stderr


def test_no_job_is_lost_when_redis_forgets():
    run = chaos("--broker", "redis", "--forget")
    assert (run.returncode, "'lost'" in run.stdout) == (0, True), run.stdout + run.stderr


@pytest.mark.parametrize(
    ("safeguard", "fault", "finding"),
    [
        ("late-ack", "kill a worker", "lost"),
        ("own-queue", "restart the database", "ran too often"),
        ("outbox", "kill a producer", "lost"),
        ("tracking", "purge a queue", "lost"),
    ],
)
def test_it_notices_when_a_safeguard_is_off(safeguard, fault, finding):
    run = chaos("--broker", "redis", "--without", safeguard, "--fault", fault, "--patience", "12")
    assert (run.returncode, bool(re.search(f"{finding}: [1-9]", run.stdout))) == (1, True), run.stderr
