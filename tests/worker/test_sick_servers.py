"""Servers that hang, or answer with errors. Each test asks what gets done meanwhile; the benchmarks ask how fast."""

import time
from contextlib import contextmanager

import psycopg
import pytest

from celery_retrykit import waiting_jobs
from tests.cli.test_commands import dangers
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.needs import free_port, until
from tests.support.relay import relay


def healthy_jobs_run(site, key, count=20):
    for _ in range(count):
        tasks.play.delay(f"{key}healthy", ["ok"])
    site.until(lambda: ledger.count(f"{key}healthy") == count)


@contextmanager
def locked(database, mode="ACCESS EXCLUSIVE"):
    with psycopg.connect(
        host="127.0.0.1", port=database["PORT"], user="postgres", dbname=database["NAME"]
    ) as other:
        other.execute(f"LOCK TABLE django_retrykit_failedjob IN {mode} MODE")
        yield


def test_a_frozen_database_stops_neither_healthy_jobs_nor_forks_nor_a_shutdown(make_site, key):
    with servers.PostgreSQL() as database, make_site("redis", database.database()) as site:
        worker = site.worker("--max-tasks-per-child", "5", concurrency=2)
        with database.frozen():
            failing = [tasks.play.delay(f"{key}{n}", ["giveup"]) for n in range(4)]
            unknown = site.app.send_task("nobody")
            healthy_jobs_run(site, key, 40)
            # Whichever table a process asks first is the one that it names.
            worker.wait_for("MainProcess] Cannot get an answer from the table of")
            worker.wait_for("Cannot write a job's row").stop()
            assert worker.process.returncode == 0
        site.worker()
        assert [site.row(result.id).reason for result in [*failing, unknown]] == ["gave_up"] * 4 + [
            "unknown_task"
        ]
        assert [ledger.count(f"{key}{n}") for n in range(4)] == [1] * 4


@pytest.mark.parametrize("mode", ["ACCESS EXCLUSIVE", "EXCLUSIVE"])
def test_a_locked_failure_table_stops_neither_healthy_jobs_nor_parked_ones(make_site, key, mode):
    with make_site("redis", "postgresql", retrykit={"PARKING": "database", "PARK_AFTER": 0}) as site:
        site.worker()
        with locked(site.config["database"], mode):
            failing = [tasks.play.delay(f"{key}{n}", ["giveup"]) for n in range(4)]
            healthy_jobs_run(site, key)
            assert site.ended(tasks.play.delay(key, ["fail", "fail", "ok"])) == "done"
        assert [len(site.row(result.id).history) for result in failing] == [2] * 4


def test_the_database_takes_over_from_a_frozen_redis(make_site, key):
    with servers.Redis() as redis, make_site(retrykit={"REDIS_URL": redis.url, "PARK_AFTER": 0}) as site:
        worker = site.worker(concurrency=2)
        site.ended(tasks.play.delay(f"{key}before", ["fail", "ok"]))
        with redis.frozen():
            results = [tasks.play.delay(f"{key}{n}", ["fail", "ok"]) for n in range(20)]
            healthy_jobs_run(site, key)
            assert {site.ended(result) for result in results} == {"done"}
            worker.wait_for("Cannot get an answer from Redis")
        late = tasks.play.delay(key, ["later:1h"])
        site.until(lambda: [job for job in waiting_jobs() if job.task_id == late.id])
        site.until(lambda: tasks.play.delay(key, ["later:1h"]) and site.runtime.redis_parking.count())
        assert {ledger.count(f"{key}{n}") for n in range(20)} == {2}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.parametrize("sickness", ["full", "demoted"])
def test_a_broker_that_refuses_writes_ends_no_worker(make_site, key, pool, sickness):
    with servers.Redis() as redis, make_site(redis.url, None, backend=redis.url) as site:
        worker = site.worker("-P", pool, concurrency=3)
        scripts = {
            "ok": [f"gate:{key}"],
            "retried": [f"gate:{key}+fail", "ok"],
            "failed": [f"gate:{key}+giveup"],
        }
        results = {name: tasks.play.delay(key + name, script) for name, script in scripts.items()}
        site.until(lambda: all(ledger.read(key + name) for name in scripts))
        with getattr(redis, sickness)():
            ledger.write(f"{key}.open")
            worker.wait_for("the worker keeps it until it can")
            if sickness == "demoted":
                worker.wait_for("Cannot fetch from Redis")
            starting = site.worker(wait=False).wait_for("Cannot use Redis as the broker now")
            time.sleep(1)  # the sickness itself
        site.until(
            lambda: [site.state(result) for result in results.values()] == ["SUCCESS", "SUCCESS", "FAILURE"]
        )
        assert [row.task_id for row in site.until(site.rows)] == [results["failed"].id]
        site.until(lambda: not redis.client.hlen("unacked"))
        assert [ledger.count(key + name) for name in scripts] == [1, 2, 1]
        assert (worker.alive(), starting.alive()) == (True, True)


def test_a_full_broker_is_still_emptied(make_site, key):
    with servers.Redis() as redis, make_site(redis.url) as site:
        site.worker()
        tasks.play.delay(key, ["gate"])
        for _ in range(20):
            tasks.play.delay(key, ["ok"] * 2)
        with redis.full():
            ledger.write(f"{key}.open")
            site.until(lambda: ledger.count(key) == 21 and not redis.client.hlen("unacked"))


@pytest.mark.parametrize("sickness", ["full", "demoted"])
def test_a_success_whose_result_is_refused_gets_no_row(make_site, key, sickness):
    with servers.Redis() as backend, make_site(backend=backend.url) as site:
        worker, result = site.worker(), tasks.play.delay(key, ["gate"])
        site.until(lambda: ledger.read(key))
        with getattr(backend, sickness)():
            ledger.write(f"{key}.open")
            site.until(lambda: worker.log().count(f"[{result.id}] received") >= 3)
        assert (site.ended(result), site.rows(), ledger.count(key)) == ("done", [], 1)


def test_a_success_whose_result_has_no_encoding_gets_no_row(make_site):
    with make_site() as site:
        worker = site.worker()
        site.ended(tasks.returns_an_object.delay())
        worker.wait_for("succeeded, but its result cannot be stored")
        assert site.rows() == []


@pytest.mark.parametrize("role", ["store", "broker"])
def test_a_name_that_moves_to_the_new_primary_is_followed(make_site, key, role):
    with servers.Redis() as old, servers.Redis() as new, relay(old) as name:
        settings = {"PARK_AFTER": 0, **({"REDIS_URL": name.url} if role == "store" else {})}
        with make_site(name.url if role == "broker" else "redis", None, retrykit=settings) as site:
            worker = site.worker()
            site.row(tasks.play.delay(f"{key}before", ["fail"]).id)
            old.client.replicaof("127.0.0.1", new.port)
            name.target = new
            with site.app.connection_for_write() as fresh:
                result = tasks.play.apply_async((key, ["fail"]), connection=fresh)
            assert site.row(result.id).attempts == 3
            assert worker.alive()


def test_the_stores_follow_a_list_of_brokers(make_site, key):
    with (
        servers.Redis() as up,
        make_site(f"redis://127.0.0.1:{free_port()}/0;{up.url}", None, retrykit={"PARK_AFTER": 0}) as site,
    ):
        site.worker()
        assert site.row(tasks.play.delay(key, ["fail"]).id).attempts == 3


def test_a_memory_alarm_leaves_one_copy_of_a_retry(make_site, redis_server, key):
    with servers.RabbitMQ() as broker, make_site(broker.url, backend=redis_server.url) as site:
        worker, result = site.worker(), tasks.play.delay(key, ["gate+fail", "ok"])
        other = tasks.play.delay(f"{key}other", ["ok"])
        site.until(lambda: ledger.read(key))
        with broker.alarmed():
            ledger.write(f"{key}.open")
            assert site.ended(other) == "done"
            worker.wait_for("Cannot get an answer from the broker")
        assert site.ended(result) == "done"
        until(lambda: not site.runtime.parking[0].count())
        site.ended(tasks.plain.delay(0))
        assert ledger.count(key) == 2


def test_a_user_that_may_not_run_scripts(make_site):
    with servers.Redis() as redis, make_site(redis.url):
        redis.client.execute_command("ACL SETUSER default -@scripting")
        assert "danger: The broker's Redis refuses scripts" in dangers()
