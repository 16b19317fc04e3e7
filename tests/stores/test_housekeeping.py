"""retrykit shares its database with a project, whose receivers and transactions it must not disturb."""

import sqlite3
import threading
import time
from contextlib import closing, contextmanager

import pytest
from django.apps import apps
from django.db import connection, models, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from celery_retrykit import erase, override_policy, pause, resume, waiting_jobs
from celery_retrykit.jobs import progress, retention
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.header import Header
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.trends import Event, this_minute
from celery_retrykit.stores.turns import NewTurn
from celery_retrykit.stores.unique import Holder
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import to_parked
from celery_retrykit.waiting.resuming import Resumes
from django_retrykit.models import (
    Control,
    FailedJob,
    Mark,
    MessagePart,
    ParkedJob,
    ParkedTerm,
    RecentErasure,
    RowTerm,
    StoredBatch,
)
from django_retrykit.stores import pruning
from django_retrykit.stores.failures import PART
from django_retrykit.stores.pruning import PAGE
from tests.admin.test_search import wait
from tests.project import sent_tasks, tasks
from tests.support import ledger
from tests.support.audit import listening

DAY = 86400


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def site(request, make_site):
    with make_site("memory://", request.param) as site:
        yield site


def let_time_pass(site, monkeypatch, days):
    """And run the duties until each has nothing more to do."""
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + days * DAY)
    Mark.objects.update(expires=F("expires") - days * DAY)  # they go by the database's clock
    RecentErasure.objects.update(at=F("at") - days * DAY)  # and so do these
    runtime = site.runtime
    Resumes(runtime)()
    for duty in (lambda: retention.prune(runtime), *runtime.database.duties().values()):
        while duty() < 1:
            pass


def filled_tables():
    own = apps.get_app_config("django_retrykit").get_models()
    return {model.__name__ for model in own if not model._meta.proxy and model.objects.exists()}


def test_everything_that_expires_is_removed_and_no_receiver_hears(site, key, monkeypatch):
    runtime, database = site.runtime, site.runtime.database
    with listening() as heard:
        tasks.play.apply((key, ["giveup"], "x" * 2 * PART), {"customer": 1})
        tasks.play.apply((key, ["giveup"]), {"customer": 2})
        erase(customer=2)
        FailedJob.objects.requeue(rate=1).batch.cancel()
        FailedJob.objects.discard()
        database.facts.put([f"beat {n}" for n in range(PAGE + 1)], 1, 60)
        database.facts.put_if_absent("claimed", 60)
        database.unique_keys.take("key", None, Holder("job", "id"), 60, None, 0)
        for task_id in ("result", "merged"):
            database.records.put(task_id, {"finished_at": 1})
        database.merged_sends.add("merged", "result", "play", False, False)
        database.trends.add({Event(this_minute(), "play", 0): 1})
        progress.end(runtime, Header(job="ended"))
        database.turns.add(turn := NewTurn("turn", "line", "job", "id", "key."))
        database.turns.finish(turn)
        pause("play", until="1h")
        override_policy("play", {"max_attempts": 9}, until="1h")
        runtime.controls.store.write("turn", "alerts", 0, '{"v": 1, "id": "alerts", "until": 0}')
        assert filled_tables() == {
            *("FailedJob", "MessagePart", "RowTerm", "StoredBatch", "BatchMember", "Incident", "Tally"),
            *("Mark", "UniqueKey", "MergedSend", "TaskRecord", "Trend", "LoggedAction", "Control"),
            *("RecentErasure", "ProgressEntry", "Turn"),
        }
        let_time_pass(site, monkeypatch, 40)
        assert filled_tables() == {"LoggedAction", "Mark"}
        assert [mark.key for mark in Mark.objects.all()] == ["creating a batch"]
        let_time_pass(site, monkeypatch, 51)
        assert (filled_tables(), heard) == ({"Mark"}, [])


def test_what_has_not_expired_stays(local, key, monkeypatch):
    tasks.play.apply((key, ["giveup"]), task_id="failed")
    local.runtime.database.records.put("failed", {"finished_at": 1})
    local.runtime.database.facts.put(["long"], 1, 50 * DAY)
    override_policy("play", {"max_attempts": 9})
    pause("play")
    let_time_pass(local, monkeypatch, 40)
    assert filled_tables() >= {"FailedJob", "Incident", "TaskRecord", "Mark"}
    assert Control.objects.count() == 2


def test_a_deletion_is_one_statement_with_its_whole_condition(site):
    database = site.runtime.database
    wait(site, "parked")
    pause("play")
    database.unique_keys.take("key", None, Holder("job", "id"), 60, None, 0)
    (job,), ((kind, name, revision, _),) = database.parking.waiting(), database.controls.read(["pause"])
    for delete, column in [
        (lambda: database.parking.withdraw([job]), "token"),
        (lambda: database.unique_keys.free("key", "job"), "job"),
        (lambda: database.controls.write(kind, name, revision, None), "revision"),
    ]:
        with listening(), CaptureQueriesContext(connection) as queries:
            delete()
        ((verb, condition),) = [
            (query["sql"].split()[0], query["sql"].split("WHERE")[1]) for query in queries
        ]
        assert (verb, connection.ops.quote_name(column) in condition) == ("DELETE", True)


def test_a_projects_own_deletion_still_cascades_and_is_heard(site, key):
    tasks.play.apply((key, ["giveup"], "x" * 2 * PART))
    assert RowTerm.objects.exists()
    with listening() as heard:
        FailedJob.objects.all().delete()
    assert ("FailedJob" in heard, MessagePart.objects.count(), RowTerm.objects.count()) == (True, 0, 0)


def test_pruning_follows_a_projects_foreign_key(local, key, monkeypatch):
    class Ticket(models.Model):
        job = models.ForeignKey(FailedJob, models.SET_NULL, null=True, related_name="+")

        class Meta:
            app_label = "auth"

    try:
        with connection.schema_editor() as editor:
            editor.create_model(Ticket)
        tasks.play.apply((key, ["giveup"]))
        Ticket.objects.create(job=FailedJob.objects.get())
        FailedJob.objects.discard()
        with listening() as heard:
            let_time_pass(local, monkeypatch, 40)
        assert (Ticket.objects.get().job_id, FailedJob.objects.count(), heard) == (None, 0, [])
    finally:
        del apps.all_models["auth"]["ticket"]
        apps.clear_cache()


@pytest.mark.slow
def test_no_retry_vanishes_under_a_receiver_for_every_model(make_site, key):
    settings = {"PARKING": "database", "PARK_AFTER": 0}
    with make_site("redis", "postgresql", retrykit=settings, include=["tests.project.audited_tasks"]) as site:
        site.worker(concurrency=3)
        for number in range(300):
            site.app.send_task("audited.flaky", (key, number), ignore_result=True)
        site.until(lambda: len({run["number"] for run in ledger.read(key)}) == 270, 180)
        site.until(lambda: FailedJob.objects.count() == 30, 180)
        assert ledger.read("audited") == []


@contextmanager
def another_writer(site):
    """It has SQLite's write lock until this thread begins a write of its own, or the block ends."""
    has_lock, may_commit = threading.Event(), threading.Event()

    def write():
        with closing(sqlite3.connect(site.config["database"]["NAME"], timeout=60)) as other:
            other.execute("INSERT INTO auth_group (name) VALUES ('theirs')")
            has_lock.set()
            may_commit.wait(60)
            other.commit()

    def note(statement):
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            may_commit.set()

    connection.ensure_connection()
    (thread := threading.Thread(target=write)).start()
    assert has_lock.wait(60)
    connection.connection.set_trace_callback(note)
    try:
        yield
    finally:
        connection.connection.set_trace_callback(None)
        may_commit.set()
        thread.join()


ACTS = {
    "a unique send": lambda: sent_tasks.single.delay("key"),
    "a debounce": lambda: sent_tasks.debounced.apply_async(("key",), countdown=60),
    "a requeue": lambda: FailedJob.objects.get().requeue(),
    "a batch": lambda: FailedJob.objects.requeue(rate=1) and StoredBatch.objects.exists(),
    "a discard": lambda: FailedJob.objects.discard() and FailedJob.objects.get().status == Status.DISCARDED,
    "a cancel": lambda: [job.cancel() for job in waiting_jobs()] == [True],
    "a pause": lambda: pause("other") or Control.objects.count() == 2,
    "a resume": lambda: resume("paused"),
    "an override": lambda: override_policy("play", {"max_attempts": 9}) or Control.objects.count() == 2,
    "an erasure": lambda: erase(customer=1).rows,
}


@pytest.mark.parametrize("act", ACTS)
def test_in_a_callers_transaction_on_sqlite_it_waits_for_another_writer(local, key, act):
    tasks.play.apply((key, ["giveup"]), {"customer": 1})
    wait(local, "parked")
    pause("paused")
    with another_writer(local), transaction.atomic():
        assert ACTS[act]()


def test_a_transaction_that_cannot_have_the_lock_can_still_read(local):
    with another_writer(local), transaction.atomic():
        apps.get_model("auth.User").objects.count()
        assert FailedJob.objects.count() == 0


def test_the_terms_of_a_parked_job_that_was_replaced_are_deleted(local, monkeypatch):
    monkeypatch.setattr(pruning, "PAGE", 2)
    store, envelope = local.runtime.database.parking, compose(tasks.play, "job", ("key", []), {})
    for _ in range(5):
        store.park(
            to_parked(local.runtime, envelope.with_headers(envelope.header().but(job="same")), Wait(2**32)),
            60,
        )
    sweep, numbers = pruning.TermSweep("default"), ParkedTerm.objects.values_list("job", flat=True).distinct()
    assert (numbers.count(), [sweep() for _ in range(3)]) == (5, [0.2, 0.2, 3600])
    assert list(numbers) == [ParkedJob.objects.get().number]
