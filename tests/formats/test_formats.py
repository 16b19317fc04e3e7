"""What a release stored, every later one opens. The samples in 1/ are never edited; a new format adds a folder."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
from django.core.management import call_command
from django.db import connection

from celery_retrykit import RequeueError, breakers, force_breaker
from celery_retrykit.messages.header import Header, load_state
from celery_retrykit.operations.batches import run_batches
from celery_retrykit.operations.requeue import Requeuer
from celery_retrykit.testing import load_job
from django_retrykit.models import BatchMember, FailedJob, StoredBatch
from tests import tasks
from tests.commands.test_commands import ids, run
from tests.privacy.conftest import OLD
from tests.support import ledger, servers

SAMPLES = Path(__file__).parent / "1"
RESULT = [Decimal("19.90"), "done"]


def test_the_header():
    header = Header.read((SAMPLES / "header.json").read_text(), "sample")
    assert (header.job, header.generation, header.started, header.crashes) == ("sample", 2, 1790000000, 1)
    assert (header.held, header.previous_wait, header.rule_counts, header.home.queue) == (
        2.5,
        4,
        (0, 1),
        "first",
    )
    assert [(attempt.number, attempt.message, attempt.wait) for attempt in header.history] == [(1, "boom", 4)]
    assert load_state(header.state) == {"total": Decimal("0.10")}


def load_redis(client, path=SAMPLES / "redis.json"):
    for key, entry in json.loads(path.read_text()).items():
        match entry:
            case {"hash": fields}:
                client.hset(key, mapping={name: value.encode("latin-1") for name, value in fields.items()})
            case {"zset": scores}:
                client.zadd(key, scores)
            case {"list": items}:
                client.rpush(key, *items)
            case {"string": value}:
                client.set(key, value)


def load_tables():
    call_command("migrate", "django_retrykit", "0002", verbosity=0)
    connection.connection.executescript((SAMPLES / "tables.sql").read_text())
    call_command("migrate", verbosity=0)


@pytest.mark.parametrize("database", ["sqlite", None], ids=["tables", "redis"])
@pytest.mark.slow
def test_stored_jobs_go_on(make_site, database):
    settings = {"KEY_PREFIX": "sample", "PARKING": "database" if database else "redis"}
    settings["TASKS"] = {"step": {"idempotency": True}}
    with (
        servers.Redis() as redis,
        make_site(redis.url, database, backend=redis.url, retrykit=settings) as site,
    ):
        load_tables() if database else load_redis(redis.client)
        site.worker(queues=["samples"])
        row = site.row("failed")
        assert (row.reason, row.attempts, row.exception_message, row.traceback) == (
            "exhausted",
            2,
            "boom",
            "Traceback",
        )
        assert Requeuer(site.runtime).requeue(row.job_id, row.generation)
        for name in ("failed", "batched", "parked"):
            assert site.ended(site.app.AsyncResult(name)) == RESULT
        assert (ledger.read("parked")[-1]["attempt"], site.row("verdict").attempts) == (2, 2)
        site.until(lambda: site.state(site.app.AsyncResult("revoked")) == "REVOKED")
        if not database:
            assert [(status.name, status.forced, status.held) for status in breakers()] == [("bank", True, 1)]
            force_breaker("bank", "closed")
            assert site.ended(site.app.AsyncResult("held")) == RESULT
            assert site.ended(tasks.step.apply_async((0, "done", ["fail"]), task_id="done")) == "earlier"


def test_a_row_of_a_newer_format_is_left_alone(local, key):
    tasks.play.apply((key, ["giveup"]))
    FailedJob.objects.update(format_version=2)
    for action in (FailedJob.objects.get().requeue, FailedJob.objects.get().discard):
        with pytest.raises(RequeueError, match="Upgrade retrykit"):
            action()
    assert FailedJob.objects.get().status == "failed"


def test_a_batch_that_names_a_queue(local, key):
    tasks.play.apply((key, ["giveup"]))
    data = json.loads((SAMPLES.parent / "2/batch.json").read_text())
    StoredBatch.objects.create(id="moved", revision=1, status="running", created=data["created"], data=data)
    BatchMember.objects.create(batch_id="moved", job=FailedJob.objects.get(), generation=0)
    run_batches(local.runtime)
    assert FailedJob.objects.values_list("status", "queue").get() == ("requeued", "other")


def test_a_unique_key_in_redis(make_site):
    with make_site(database=None) as site:
        site.runtime.redis.set(f"{site.runtime.prefix}:unique:key", (SAMPLES / "unique.json").read_text())
        holder = site.runtime.unique_keys.holder("key")
        site.runtime.unique_keys.free("key", holder.job)
        assert (holder.task_id, site.runtime.unique_keys.holder("key")) == ("first", None)


def test_an_export():
    job = load_job(SAMPLES / "export.jsonl")
    assert (job.task_name, job.attempt, job.kwargs) == (
        "play",
        3,
        {"total": Decimal("19.90"), "order_id": 4711},
    )


def test_what_was_encrypted_with_its_index_its_orders_and_its_log(make_site):
    settings = {"KEY_PREFIX": "sample", "ENCRYPTION_KEYS": [OLD], "ENVIRONMENT": "production"}
    with servers.Redis() as redis, make_site(redis.url, None, retrykit=settings):
        load_redis(redis.client, SAMPLES.parent / "2/encrypted.json")
        assert (ids("--arg", "order_id=4711"), "19.90" in run("export")[1]) == (["failed"], True)
        assert "parked" in run("waiting", "--arg", "order_id=4711")[1]
        assert all("globex" in run(command)[1] for command in ("pause", "activity"))
        assert "max_attempts" in run("override")[1]
