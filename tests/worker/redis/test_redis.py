"""Messages on Redis, which only emulates acknowledgement."""

import signal

import pytest

from celery_retrykit import waiting_jobs
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.relay import relay


@pytest.fixture(params=["", "shared:"], ids=["plain", "key prefix"])
def site(request, make_site):
    options = {"visibility_timeout": 2, "global_keyprefix": request.param}
    options |= {"unacked_restore_interval": 1, "unacked_restore_throttle": 1}
    with (
        servers.Redis() as redis,
        make_site(redis.url, backend=redis.url, conf={"broker_transport_options": options}) as site,
    ):
        site.redis, site.unacked = redis.client, f"{request.param}unacked"
        yield site


def test_long_runs_and_waits_start_once_and_a_killed_workers_job_runs_elsewhere(site, key):
    first = site.worker(concurrency=2)
    long_run = tasks.play.delay(f"{key}run", ["sleep:6"])
    long_wait = tasks.play.delay(f"{key}wait", ["later:5s", "ok"])
    site.until(lambda: list(waiting_jobs()))  # shorter than PARK_AFTER, but an ETA would be unsafe
    stuck = tasks.play.delay(key, ["gate", "ok"])
    site.until(lambda: ledger.read(key))
    site.worker()
    site.ended(long_run)
    site.ended(long_wait)
    assert [len(ledger.read(key + name)) for name in ("run", "wait", "")] == [1, 2, 1]

    first.kill()
    assert site.ended(stuck) == "done"
    site.until(lambda: not site.redis.hlen(site.unacked))


def test_messages_stay_hidden_through_a_warm_shutdown(site, key):
    first = site.worker()
    result = tasks.play.delay(key, ["sleep:8"])
    site.until(lambda: ledger.read(key))
    site.worker()
    first.stop()
    assert site.ended(result) == "done"
    assert (len(ledger.read(key)), site.redis.hlen(site.unacked)) == (1, 0)


def test_a_worker_that_dies_as_it_fetches_loses_nothing(site, key):
    frozen = site.worker()
    site.ended(tasks.plain.delay(0))
    frozen.process.send_signal(signal.SIGSTOP)  # with BRPOP, the next message would die in its socket
    result = tasks.play.delay(key, ["ok"])
    frozen.kill()
    site.worker()
    assert site.ended(result) == "done"


def test_what_is_not_a_message_gets_a_row(site):
    worker = site.worker()
    site.redis.lpush(site.unacked.replace("unacked", site.queue), b"\xff junk", b"{}")
    site.until(lambda: [row.reason for row in site.rows()] == ["undecodable"] * 2)
    assert site.ended(tasks.plain.delay(1)) == 1
    assert worker.alive()


def test_the_last_acknowledgement_before_a_shutdown_arrives(make_site):
    with (
        servers.Redis() as redis,
        make_site(redis.url, backend=redis.url, include=["tests.tweaks.stops_at_an_ack"]) as site,
    ):
        worker = site.worker()
        assert site.ended(tasks.plain.delay(1)) == 1
        site.until(lambda: not worker.alive())
        assert (redis.client.hlen("unacked"), redis.client.llen(site.queue)) == (0, 0)


def test_an_early_acknowledgement_does_not_wait_for_a_free_child(make_site, key):
    options = {
        "conf": {"worker_disable_prefetch": True},
        "include": ["tests.project.plain_tasks", "tests.tweaks.never_looks"],
    }
    with servers.Redis() as redis, relay(redis, 0.01) as far, make_site(far.url, **options) as site:
        site.worker(concurrency=2)
        for name in "ab":
            site.app.send_task("shop.mail", (key + name, ["gate"]), queue="both")
        redis.client.rename("both", site.queue)
        site.until(lambda: ledger.read(f"{key}a") and ledger.read(f"{key}b"))
        site.until(lambda: not redis.client.hlen("unacked"))
