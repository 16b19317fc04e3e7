"""retrykit's keys on a Redis Cluster. With no database, the rows are there too."""

import pytest

from celery_retrykit import PolicyError, waiting_jobs
from celery_retrykit.diagnosis.doctor import examine
from celery_retrykit.outages import is_outage
from celery_retrykit.settings import get_settings
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import ledger
from tests.support.cluster import Cluster

GUARDS = {
    "breaker": {"min_calls": 20},
    "budget": {},
    "concurrency": {"limit": 2},
    "rate": {"limit": "100/s"},
    "idempotency": True,
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running:
        yield running


@pytest.fixture(scope="module")
def site(cluster, make_site):
    settings = {"REDIS_URL": cluster.url, "PARK_AFTER": 0, "TASKS": {"by.settings": tasks.QUICK | GUARDS}}
    with make_site("redis", None, retrykit=settings) as site:
        site.main = site.worker(concurrency=2)
        yield site
        assert site.main.alive()


def retry_give_up_and_requeue(site, key):
    job = tasks.by_settings.delay(key, ["fail", "giveup", "ok"])
    assert (site.row(job.id).attempts, run("requeue", job.id, "--rate", "5")[0]) == (2, 0)
    site.row(job.id, "resolved")


def test_guards_parking_and_rows(site, cluster, key):
    retry_give_up_and_requeue(site, key)
    assert cluster.primary_of(site.runtime.prefix).client.keys(f"*{site.queue}*")
    assert not [
        finding for finding in examine(site.app) if "luster" in finding.problem or "Cannot" in finding.problem
    ]


def test_through_a_resharding(site, cluster, key):
    waiting = tasks.play.delay(f"{key}waiting", ["later:1h", "ok"])
    site.until(lambda: list(waiting_jobs()))
    with cluster.moving(site.runtime.prefix):
        with pytest.raises(Exception) as raised:  # noqa:  PT011
            site.runtime.redis.register_script("return 1")()
        assert is_outage(raised.value)
        failing = tasks.play.delay(f"{key}failing", ["fail", "giveup"])
        site.until(lambda: ledger.count(f"{key}failing") == 2)
    assert (site.row(failing.id, timeout=60).reason, next(waiting_jobs()).run_now()) == ("gave_up", True)
    assert site.ended(waiting) == "done"
    retry_give_up_and_requeue(site, key)


def test_through_a_failover(site, cluster, key):
    waiting = tasks.play.delay(f"{key}waiting", ["later:2s", "ok"])
    site.until(lambda: list(waiting_jobs()))
    cluster.fail_over(site.runtime.prefix)
    assert site.ended(waiting, 60) == "done"
    retry_give_up_and_requeue(site, key)


def test_the_wrong_address_is_named(make_site, cluster):
    node = next(node for node in cluster.nodes if node.process)
    with make_site(retrykit={"REDIS_URL": node.url}) as site:
        assert any("redis+cluster://" in finding.fix for finding in examine(site.app))
    with (
        pytest.raises(PolicyError, match="database 0"),
        make_site(retrykit={"REDIS_URL": f"{cluster.url}/3"}),
    ):
        get_settings()
