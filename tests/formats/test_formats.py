"""What a release stored, every later one opens. The samples in 1/ are never edited; a new format adds a folder."""

import json
import time
from decimal import Decimal
from pathlib import Path

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection

from celery_retrykit import RequeueError, breakers, force_breaker
from celery_retrykit.jobs import progress
from celery_retrykit.jobs.updates import load_wait, story_from
from celery_retrykit.messages.header import Header, load_state
from celery_retrykit.messages.sequence import may_repeat, sequence_of
from celery_retrykit.operations.controls import pauses
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.operations.requeue.batches import run_batches
from celery_retrykit.stores.control_cache import ActiveControls
from celery_retrykit.stores.control_snapshots import ControlSnapshot
from celery_retrykit.stores.index import About, Asking, term_of
from celery_retrykit.stores.outlines import Outline, tasks_in
from celery_retrykit.stores.progress import Entry
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.stores.tracked import Write
from celery_retrykit.stores.waits import PAUSE_IN_FORMAT_1
from celery_retrykit.testing import load_job
from celery_retrykit.waiting.converting import convert_older_waits
from celery_retrykit.waiting.indexing import Indexer
from celery_retrykit.worker.cancellations import Cancellations
from django_retrykit.models import BatchMember, FailedJob, StoredBatch, TrackedJob
from django_retrykit.stores import tracked_terms
from tests.cli.test_commands import ids, run
from tests.operations.privacy.conftest import OLD
from tests.project import resuming_tasks, tasks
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
            site.until(lambda: next(iter(breakers())).held)  # once the leader has converted it
            assert [(status.name, status.forced, status.held) for status in breakers()] == [("bank", True, 1)]
            force_breaker("bank", "closed")
            assert site.ended(site.app.AsyncResult("held")) == RESULT
            assert site.ended(tasks.step.apply_async((0, "done", ["fail"]), task_id="done")) == "earlier"


def test_held_jobs_that_are_indexed_before_they_are_converted_keep_their_holders(make_site):
    with servers.Redis() as redis, make_site(redis.url, None, retrykit={"KEY_PREFIX": "sample"}) as site:
        load_redis(redis.client)
        # As version 0.2 held a job for a pause.
        key, lane, due = "a55b36953f389142.parked.0", "fff12345", time.time() + PAUSE_IN_FORMAT_1
        label = {"v": 1, "id": "parked", "task": "step", "why": "pause step", "lane": lane}
        redis.client.hset("sample:parked:labels", key, "0" * 32 + json.dumps(label))
        redis.client.zadd("sample:parked:due", {key: due})
        redis.client.zadd("sample:parked:lanes", {f"{lane}{due:019.6f}{key}": 0})
        store = site.runtime.redis_parking
        index = Indexer(site.runtime, store)
        site.until(lambda: index() and all(job.about for job in store.waiting()))
        site.until(lambda: convert_older_waits(site.runtime))
        assert ([status.held for status in breakers()], store.count_held()) == ([1], 2)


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


@pytest.mark.parametrize(("sample", "is_running"), [("1/unique.json", False), ("3/unique.json", True)])
def test_a_unique_key_in_redis(make_site, sample, is_running):
    with make_site(database=None) as site:
        site.runtime.redis.set(f"{site.runtime.prefix}:unique:key", (SAMPLES.parent / sample).read_text())
        keys = site.runtime.unique_keys
        holder = keys.holder("key")
        assert (holder.is_running, keys.begin_attempt("key", "another")) == (is_running, not is_running)
        keys.free("key", holder.job)
        assert (holder.task_id, keys.holder("key")) == ("first", None)


def test_the_copy_of_the_pauses():
    copy = ControlSnapshot.load((SAMPLES / "orders_copy.json").read_text())
    assert (copy.at, [pause.title for pause in ActiveControls.of(copy.records).pauses]) == (
        1790000000,
        ["mail[globex]"],
    )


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


def test_held_jobs_in_format_2(make_site):
    with servers.Redis() as redis, make_site(redis.url, None, retrykit={"KEY_PREFIX": "sample"}) as site:
        load_redis(redis.client, SAMPLES.parent / "3/held_jobs.json")
        store, (pause,) = site.runtime.redis_parking, pauses.pauses(site.runtime)
        assert [(job.task_id, job.kind, job.why, job.is_released) for job in store.waiting()] == [
            ("job1", "guard", "concurrency by.settings", False),
            ("job2", "pause", "pause by.settings", False),
        ]
        assert (pauses.count_held(site.runtime, pause), len(store.holders("concurrency:"))) == (1, 1)
        held = site.runtime.codec.load(store.peek(next(store.waiting()).key).message).header()
        assert store.first_held(held.reservation.guard, 9) == {held.reservation.key: held.place}


def test_a_tracked_jobs_term_its_cancellation_and_a_recent_erasure(local):
    samples = json.loads((SAMPLES.parent / "3/tracked_search.json").read_text())
    for name, row in samples.items():
        apps.get_model("django_retrykit", name).objects.create(**row)
    key, wanted = samples["TrackedTerm"]["job"], Asking(Keyring()).argument("id", 4711)
    assert list(tracked_terms.candidates("default", [[wanted]])) == [key]
    (cancellations := Cancellations(local.runtime)).read()
    assert [cancellations.has("order-4711", 1790000000000001 + later) for later in (0, 1)] == [True, False]
    about = About(terms=(term_of("4711", "order.id"),)).dump(Keyring())
    late = Write(**dict.fromkeys(Write._fields) | {"key": key, "version": 8, "age": 1e9, "about": about})
    assert local.runtime.database.tracked_search.without_erased_data([late])[0].about == ""


def test_a_tracked_job(local):
    row = json.loads((SAMPLES.parent / "3/tracked_job.json").read_text())
    TrackedJob.objects.create(**row | {"message": row["message"].encode()})
    (record,) = local.runtime.database.tracked.look_up([row["key"]], with_messages=True)
    envelope, (_, wait) = (
        local.runtime.codec.load(record.message),
        load_wait(record.wait, local.runtime.scope.keyring),
    )
    assert (record.state, wait.why, wait.due, story_from(row["story"])[0].what) == (
        "held",
        "rate play[acme]",
        1790003600,
        "guard",
    )
    assert (sequence_of(envelope.headers), may_repeat(envelope)) == (record.sequence, True)


def test_a_jobs_progress_and_its_turn(local, tmp_path):
    sample = json.loads((SAMPLES.parent / "3/progress.json").read_text())
    entries, header = (
        [Entry.load(text, Keyring()) for text in sample["entries"]],
        Header.read(sample["header"], "t1"),
    )
    assert [[entry.slot for entry in entries], [entry.dump(Keyring()) for entry in entries]] == [
        sample["slots"],
        sample["entries"],
    ]
    for entry in entries:
        local.runtime.progress.put(header.identity, entry, None)
    found = progress.entries_of(local.runtime, header)
    assert ([entry.name for entry in found], progress.latest_state(header, found)) == (
        ["charge", "rows", "mail"],
        '{"sum":1}',
    )
    assert (header.in_line("l1", skips=True).turn, header.forgiven) == (header.turn, 2)
    (path := tmp_path / "export.jsonl").write_text(json.dumps(sample["export"]))
    assert (load_job(path).replay(), resuming_tasks.ran("sample")) == (6, [2, 3])


def test_an_outline():
    sample = (SAMPLES.parent / "3/outline.json").read_text()
    outline = Outline.load(About.load(About(outline=sample).dump(Keyring()), Keyring()).outline)
    assert (outline.workflow, outline.group, outline.on_error[0]) == ("g2", "g1", ["shop.refund"])
    assert tasks_in(outline.parts) == {"shop.pack": 1, "shop.ship": 1, "shop.email": 5000}
    assert json.loads(outline.dump()) == json.loads(sample)
