"""Each patch does its work on a real worker, DISABLE takes it away, and its probe notices a part that has moved."""

import json
import signal

import billiard.pool
import pytest
from celery.app import trace
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend
from celery.concurrency.asynpool import AsynPool
from celery.worker import strategy
from celery.worker.consumer.consumer import Consumer
from celery.worker.control import Panel
from kombu import Exchange, Queue
from kombu.transport import SQS
from kombu.transport import redis as kombu_redis

from celery_retrykit import waiting_jobs
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.worker.patches import PATCHES
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import ledger, servers

OPTIONAL = [patch.name for patch in PATCHES if patch.without]

MOVES = {
    "protected-tasks": (trace, "fast_trace_task"),
    "first-eta": (strategy, "default"),
    "redis-fetch": (kombu_redis.Channel, "_brpop_start"),
    "redis-acks": (kombu_redis.virtual.QoS, "restore_unacked_once"),
    "redis-client": (kombu_redis.Channel, "_put"),
    "sqs-visibility": (SQS.Channel, "basic_ack"),
    "dead-connections": (Consumer, "connection_for_write"),
    "unknown-messages": (Consumer, "create_task_handler"),
    "revoke": (Panel.data, "revoke"),
    "nested-chords": (Backend, "chord_error_from_stack"),
    "chords": (RedisBackend, "on_chord_part_return"),
    "pool-flush": (Consumer, "on_close"),
    "child-sigterm": (billiard.pool.Worker, "after_fork"),
    "retry-info": (trace.TraceInfo, "handle_retry"),
    "gc-freeze": (AsynPool, "_create_worker_process"),
}


@pytest.mark.parametrize("name", [patch.name for patch in PATCHES])
def test_a_part_that_has_moved_is_named_and_can_be_done_without(make_site, monkeypatch, name):
    (owner, part), broker = MOVES[name], "sqs" if name.startswith("sqs") else "redis"
    with make_site(broker) as site:
        assert problems(site.app) == []
        replace = monkeypatch.setitem if owner is Panel.data else monkeypatch.setattr
        replace(owner, part, lambda task: (task.Request, task.headers))  # all that another patch asks of it
        (problem,) = map(str, problems(site.app))
    assert problem.startswith(f"Patch {name!r}: does not fit Celery 5.")
    assert (f"add {name!r} to DISABLE" in problem) == (name in OPTIONAL)
    with make_site(broker, retrykit={"DISABLE": [name]}) as site:
        assert bool(problems(site.app)) == (name not in OPTIONAL)


def test_a_worker_does_not_start_with_a_patch_that_does_not_fit(make_site):
    program = (
        "from kombu.transport.redis import Channel; del Channel._brpop_read; "
        "from celery.bin.celery import celery; celery(['-A', 'tests.project.app', 'worker'])"
    )
    with make_site() as site:
        worker = site.spawn("-c", program)
        assert worker.process.wait(60) != 0
        assert "Patch 'redis-fetch': does not fit" in worker.log()


def test_the_doctor_lists_them_and_a_wrong_name_is_refused(make_site):
    with make_site("rabbitmq", retrykit={"DISABLE": " GC-freeze"}):
        report = json.JSONDecoder().raw_decode(run("doctor", "--json")[1])[0]
        states = {patch["name"]: patch["state"] for patch in report["patches"]}
        assert (states["revoke"], states["gc-freeze"], states["redis-fetch"]) == ("on", "off", "not needed")
        assert "The patch 'gc-freeze' is off, so each prefork" in run("doctor")[1]
    with make_site(retrykit={"DISABLE": ["redis_fetch"]}) as site:
        assert "Did you mean 'redis-fetch'?" in str(problems(site.app)[0])


@pytest.fixture(scope="module", params=[True, False], ids=["on", "off"])
def site(request, make_site):
    settings = {"DISABLE": [] if request.param else OPTIONAL}
    conf = {"broker_transport_options": {"visibility_timeout": 5}}
    with (
        servers.Redis() as redis,
        make_site(redis.url, backend=redis.url, retrykit=settings, conf=conf) as site,
    ):
        site.is_on, site.redis, site.main = request.param, redis.client, site.worker("-P", "prefork")
        yield site


def test_a_job_retries_and_gets_its_row_either_way(site, key):
    assert site.row(tasks.play.delay(key, ["fail"]).id).attempts == 3


def test_redis_fetch(site, key):
    """A message that arrives while the worker is frozen stays in Redis, or else is in the worker's socket alone."""
    site.until(lambda: any({"b", "t"} & {*client["flags"]} for client in site.redis.client_list()))
    site.main.process.send_signal(signal.SIGSTOP)
    result = tasks.plain.delay(1)
    is_in_redis = site.redis.llen(site.queue) + site.redis.hlen("unacked")
    site.main.process.send_signal(signal.SIGCONT)
    assert site.ended(result) == 1
    assert is_in_redis or not site.is_on
    assert ("cmdstat_brpop" not in site.redis.info("commandstats")) == site.is_on


def test_redis_acks(site, key):
    result = tasks.play.delay(key, ["sleep:2.5"])
    scores = set()

    def has_ended():
        scores.update(score for _, score in site.redis.zrange("unacked_index", -1, -1, withscores=True))
        return site.state(result) == "SUCCESS"

    site.until(lambda: ledger.read(key))
    site.until(has_ended)
    assert (len(scores) > 1) == site.is_on


def test_redis_client(site):
    assert (site.ended(tasks.count_clients_of_publishes.delay(5)) == 0) == site.is_on


def test_unknown_messages(site):
    result = site.app.send_task("nobody")
    assert type(site.ended(result)).__name__ == "NotRegistered"
    assert bool(site.rows(result.id)) == site.is_on


def test_revoke(site, key):
    result = tasks.play.delay(key, ["later:1h"])

    def is_parked():
        return result.id in [job.task_id for job in waiting_jobs()]

    site.until(is_parked)
    # As a process without retrykit does it.
    site.app.control.broadcast("revoke", {"task_id": result.id}, reply=True, limit=1, timeout=10)
    site.ended(tasks.plain.delay(0))
    site.until(lambda: is_parked() != site.is_on)


def test_gc_freeze(site):
    assert (site.ended(tasks.count_frozen_objects.delay()) > 10_000) == site.is_on


def test_pool_flush(site, key):
    """The pool still hears the end of a job that ran through a lost connection."""
    result = tasks.play.delay(key, ["gate"])
    site.until(lambda: ledger.read(key))
    connections = site.main.log().count("Connected to")
    for client in site.redis.client_list():
        if client["cmd"] == "subscribe" or client["cmd"] in ("blmove", "brpop", "eval"):
            site.redis.client_kill_filter(_id=client["id"])
    site.until(lambda: site.main.log().count("Connected to") > connections)
    ledger.write(f"{key}.open")
    assert site.ended(result) == "done"
    if site.is_on:
        site.until(lambda: not site.redis.hlen("unacked"))
        assert len(ledger.read(key)) == 1


@pytest.mark.parametrize("is_a_loop", [False, True], ids=["dead letters", "a loop"])
def test_a_queues_own_dead_lettering_goes_on(make_site, key, is_a_loop):
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{key}.dead"}
    back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": key, "x-message-ttl": 100}
    with make_site("rabbitmq", conf={"task_queues": {key: {"queue_arguments": to_dead}}}) as site:
        worker = site.worker(queues=[key])
        with site.app.connection_for_write() as connection:
            dead = Queue(f"{key}.dead", Exchange(""), queue_arguments=back if is_a_loop else None)(connection)
            dead.declare()
            connection.Producer().publish(
                [[], {}, {}], routing_key=key, headers={"task": "nobody", "id": key}
            )
            if is_a_loop:
                site.until(lambda: worker.log().count("giving up (unknown_task)") >= 3)
            else:
                assert site.until(dead.get).headers["x-death"][0]["reason"] == "rejected"
        assert site.row(key).reason == "unknown_task"
