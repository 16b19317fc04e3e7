"""A job that an open breaker has refused neither runs nor is lost, whatever goes wrong as it is parked."""

import pytest
import redis

from celery_retrykit import Retrier, force_breaker, waiting_jobs
from celery_retrykit.guards.script import Script
from tests.support import ledger, servers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site, redis_server):
    options = {"retrykit": {"REDIS_URL": redis_server.url}, "include": ["tests.guards.faulty_holds"]}
    with make_site(request.param, **options) as site:
        site.main = site.worker()
        yield site


@pytest.mark.parametrize("fault", ["answer is late", "command is late", "command is repeated", "bug"])
def test_one_copy_waits_and_runs_once(site, key, fault):
    def is_held():
        return [job.why for job in waiting_jobs() if job.task_id == result.id] == [f"breaker held[{key}]"]

    force_breaker("held", "open", key=key)
    result = site.app.send_task("held", (key, fault))
    deliveries = 1 if fault == "command is repeated" else 2
    site.until(lambda: site.main.log().count(f"[{result.id}] received") >= deliveries and is_held(), 90)
    site.until(lambda: ledger.count(f"{key}.admissions") >= deliveries, 90)
    assert not ledger.read(key)
    force_breaker("held", "closed", key=key)
    assert site.ended(result, 90) == "done"
    site.ended(site.app.send_task("plain", (0,)))
    assert ledger.count(key) == 1
    site.until(lambda: not list(waiting_jobs()))
    assert not site.rows(result.id)


def test_redis_freezes_just_before_it_parks_the_job(make_site, key):
    options = {"include": ["tests.guards.faulty_holds"]}
    with (
        servers.Redis() as server,
        make_site("rabbitmq", retrykit={"REDIS_URL": server.url}, **options) as site,
    ):
        worker = site.worker()
        force_breaker("held", "open", key=key)
        result = site.app.send_task("held.late", (key, "redis freezes"))
        site.until(lambda: ledger.read(f"{key}.fault"), 60)
        with server.frozen():
            ledger.write(f"{key}.frozen")
            worker.wait_for("Cannot tell whether a guard has parked a job")
            assert not ledger.read(key)
        force_breaker("held", "closed", key=key)
        assert site.ended(result, 120) == "done"
        site.until(lambda: not list(waiting_jobs()), 60)
        assert ledger.count(key) == 1


def test_an_inline_call_raises_an_error_that_is_no_outage(site, monkeypatch):
    def refuse(*_):
        raise redis.ResponseError("NOPERM")

    monkeypatch.setattr(Script, "take", refuse)
    with pytest.raises(redis.ResponseError):
        Retrier({"breaker": {"name": "inline"}}).call(pytest.fail)
