"""Queues, workers and their alerts, with real workers."""

import json

import pytest

from celery_retrykit.alerts import silence
from celery_retrykit.jobs.successes import last_expected_successes
from celery_retrykit.operations import liveness
from celery_retrykit.operations.fleet import Fleet
from celery_retrykit.stores.alerts import AlertState
from tests.fleet.conftest import run
from tests.project import tasks
from tests.support import ledger
from tests.support.people import Person
from tests.support.relay import relay

pytestmark = pytest.mark.slow

QUICK = {"include": ["tests.tweaks.quick_silence"]}


def raised(site):
    return sorted(state.about for state in site.runtime.controls.all(AlertState) if state.is_open)


@pytest.mark.parametrize(("broker", "database"), [("redis", "postgresql"), ("rabbitmq", "sqlite")])
def test_a_mistyped_queue_and_two_hung_jobs(make_site, key, monkeypatch, broker, database):
    monkeypatch.setattr(silence, "MOVED_WITHIN", 1.0)
    expect = {"EXPECT": {tasks.play.name: {"longest": "1s", "every": "1h"}}}
    with make_site(broker, database, retrykit=expect, **QUICK) as site:
        site.worker(concurrency=2)
        mistyped = f"{site.queue}x"
        hung = [tasks.play.delay(f"{key}{n}", [f"gate:{key}"]) for n in range(2)]
        site.until(lambda: ledger.read(f"{key}0") and ledger.read(f"{key}1"))
        for number in range(60):
            tasks.play.apply_async((key, ["ok"]), queue=mistyped if number < 10 else site.queue)
        site.until(lambda: raised(site) == ["overrun", "stalled", "unread"], 60)

        def lengths():
            return {queue.name: queue.length for queue in Fleet(site.runtime).queues if queue.length}

        site.until(lambda: lengths() == {site.queue: 50, mistyped: 10})
        words = ("which has 10 jobs", "has 50 jobs, and none has begun", hung[0].id, hung[1].id)
        for show in (lambda: run("health")[1], lambda: Person("ann").open("overview/")):
            site.until(lambda show=show: (shown := show()) and all(each in shown for each in words))
        assert run("health")[0] == 1
        (worker,) = json.loads(run("workers", "--json")[1])
        assert (worker["slots"], worker["slots_in_use"], worker["state"]) == (2, 2, "ok")
        assert {job["task_id"] for job in worker["running"]} == {each.id for each in hung}
        assert run("health", "--worker", worker["name"])[0] == 0

        ledger.write(f"{key}.open")
        site.app.control.add_consumer(mistyped)
        site.until(lambda: not raised(site) and not lengths(), 60)
        site.until(lambda: last_expected_successes(site.runtime, ["play"])["play"])
        site.until(lambda: "silence: ok" in run("health")[1])
        assert "Queue is no longer stalled" in site.processes[0].log()


@pytest.mark.parametrize("pool", ["solo", "gevent"])
def test_a_main_loop_that_waits_for_its_job_is_not_stuck(make_site, key, pool):
    with make_site("redis", None, **QUICK) as site:
        site.worker("-P", pool)
        for _ in range(2):
            tasks.play.delay(key, ["gate"])

        def long_at_work():
            return [w for w in Fleet(site.runtime).workers if w.running and w.running[0].seconds > 2.5]

        (worker,) = site.until(long_at_work)
        assert (worker.silent_for, worker.slots, worker.slots_in_use) == (0, 1, 1)
        assert liveness.probe(site.runtime, worker.name)[0]


@pytest.mark.parametrize(("broker", "database"), [("redis", None), ("rabbitmq", "sqlite")])
def test_a_worker_gets_out_of_a_dead_connection(make_site, request, key, broker, database):
    server = request.getfixturevalue(f"{broker}_server")
    with (
        relay(server) as between,
        make_site(broker, database, conf={"broker_heartbeat": 2}, include=["tests.tweaks.impatient"]) as site,
    ):
        port = between.server_address[1]
        with site.configured(broker=server.url.replace(f":{server.port}", f":{port}")):
            site.worker()
        assert site.ended(tasks.play.delay(key, ["ok"]), 60) == "done"
        between.go_silent()
        assert site.ended(tasks.play.delay(key, ["ok"]), 120) == "done"
