"""Servers that stop in the middle of runs and retries."""

import time
from collections import Counter

import pytest
from celery import chain
from django.db import connection

from tests.project import tasks
from tests.support import ledger, servers

OUTAGE = 10


def our_lines(worker):
    return [line for line in worker.log().splitlines() if "Cannot " in line and "consumer:" not in line]


@pytest.mark.parametrize(
    ("server", "database"),
    [(servers.Redis, "sqlite"), (servers.Redis, None), (servers.RabbitMQ, "sqlite")],
    ids=["redis", "redis alone", "rabbitmq"],
)
def test_broker_down(make_site, redis_server, key, server, database):
    with server() as broker:
        backend = broker.url if server is servers.Redis else redis_server.url
        conf = {"result_backend_transport_options": {"retry_policy": {"max_retries": 1}}}
        with make_site(broker.url, database, backend=backend, conf=conf) as site:
            worker = site.worker(concurrency=5)
            gate = f"gate:{key}"
            scripts = {"ok": [gate], "retried": [f"{gate}+fail", "ok"], "failed": [f"{gate}+giveup"]}
            scripts |= {"crashed": [f"{gate}+kill", "ok"]}
            waiting = tasks.play.delay(f"{key}waiting", ["later:6s", "ok"])
            results = {name: tasks.play.delay(key + name, script) for name, script in scripts.items()}
            chained = chain(tasks.step.s(0, f"{key}chained", [gate]), tasks.plain.s())()
            site.until(lambda: all(ledger.read(key + name) for name in [*scripts, "chained"]))
            queued = [tasks.play.delay(f"{key}{n}", ["fail", "ok"]) for n in range(30)]

            broker.stop()
            ledger.write(f"{key}.open")
            time.sleep(OUTAGE)  # the outage itself
            broker.start()

            for result in (*queued, waiting, results["ok"], results["retried"], results["crashed"]):
                assert site.ended(result, 90) == "done"
            site.until(lambda: site.state(chained) == "SUCCESS", 90)
            assert site.row(results["failed"].id).reason == "gave_up"
            assert str(site.ended(results["failed"])) == "enough"
            assert worker.alive()
            assert len(our_lines(worker)) < 40
            if server is servers.Redis:  # RabbitMQ delivers again all that was running
                runs = {name: len(ledger.read(key + name)) for name in [*scripts, "waiting", "chained"]}
                assert runs == {"ok": 1, "retried": 2, "failed": 1, "crashed": 2, "waiting": 2, "chained": 1}
                site.until(lambda: not broker.client.hlen("unacked"))


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_database_down(make_site, key, broker):
    with servers.PostgreSQL() as database, make_site(broker, database.database()) as site:
        started, worker = time.monotonic(), site.worker()
        requeued = site.job(tasks.play.delay(f"{key}requeued", ["giveup", f"gate:{key}"]).id)
        requeued.requeue()
        database.stop()
        connection.close()
        ledger.write(f"{key}.open")
        failed = tasks.play.delay(key, ["fail:the original"])
        recovered = tasks.handled.delay(f"{key}recovered", ["giveup"])
        unknown = site.app.send_task("nobody")
        assert str(site.ended(failed, 120)) == "the original"
        assert site.ended(recovered, 120) == "fallback"
        assert site.ended(tasks.play.delay(f"{key}other", ["fail", "ok"]), 120) == "done"
        site.until(lambda: worker.log().count(f"[{failed.id}] received") >= 5, 120)
        problems = Counter(line.split(": ", 1)[1].split(" (")[0] for line in our_lines(worker))
        assert max(problems.values()) <= 1 + (time.monotonic() - started) // 60  # each is said once a minute
        # A slow machine makes any number of tables seem to hang, which is one problem.
        assert len({problem.split(" the table of ")[0] for problem in problems}) < 10
        assert sum("background work" in problem for problem in problems) <= 1
        database.start()

        row = site.row(failed.id, timeout=120)
        assert (row.exception_message, row.attempts, len(ledger.read(key))) == ("the original", 3, 3)
        assert "in perform" in row.traceback
        site.row(recovered.id, "recovered", timeout=120)
        assert len(ledger.read(f"{key}recovered.recover")) == 1
        site.row(requeued.task_id, "resolved", timeout=120)
        assert site.row(unknown.id, timeout=120).reason == "unknown_task"
        assert site.state(failed) == "FAILURE"


def test_a_requeue_and_a_durable_call_outlast_a_broker_that_is_down(make_site, key):
    with servers.Redis() as broker, make_site(broker.url) as site:
        site.worker()
        job = site.job(tasks.play.delay(key, ["giveup", "ok"]).id)
        broker.stop()
        assert job.requeue()
        assert (job.status, job.send_at is not None) == ("requeued", True)
        tasks.sync(f"{key}durable", ["fail", "ok"])
        broker.start()
        site.row(job.task_id, "resolved", timeout=60)
        site.until(lambda: len(ledger.read(f"{key}durable")) == 2)


def test_result_backend_down(make_site, key):
    conf = {"result_backend_transport_options": {"retry_policy": {"max_retries": 1}}}
    with servers.Redis() as backend, make_site(backend=backend.url, conf=conf) as site:
        worker = site.worker(concurrency=2)
        steps = [tasks.step.si(0, f"{key}{n}", [f"gate:{key}"]) for n in range(3)]
        chained, large = chain(*steps)(), tasks.play.delay(key, ["gate+large"])
        backend.stop()
        ledger.write(f"{key}.open")
        site.until(lambda: worker.log().count(f"[{chained.id}] received") >= 3, 90)
        backend.start()
        site.until(lambda: {site.state(r) for r in (large, chained, chained.parent)} == {"SUCCESS"}, 60)
        assert site.ended(large) == "x" * 200_000
        assert [len(ledger.read(f"{key}{n}")) for n in ("", 0, 1, 2)] == [1] * 4


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_jobs_that_are_cancelled_with_their_connection_run_again(make_site, key, pool):
    conf = {"worker_cancel_long_running_tasks_on_connection_loss": True}
    with servers.Redis() as broker, make_site(broker.url, backend=broker.url, conf=conf) as site:
        worker, result = site.worker("-P", pool), tasks.play.delay(key, ["gate", "ok"])
        site.until(lambda: ledger.read(key))
        broker.stop()
        worker.wait_for("Cannot connect to")
        broker.start()
        site.until(lambda: site.state(result) == "SUCCESS", 60)
