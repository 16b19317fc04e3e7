"""Tracking at the sender: it never makes a send fail or wait, wherever the send is made."""

import asyncio
import os
import threading
import time

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.db import OperationalError, connection, transaction
from django.test import TestCase
from django.test.utils import CaptureQueriesContext
from kombu.exceptions import EncodeError

from celery_retrykit.jobs import update_buffer
from celery_retrykit.jobs.tracking import buffer_of
from django_retrykit.models import Mark, TrackedJob
from tests.project import tasks
from tests.support import servers
from tests.support.needs import until


def tracked():
    return set(TrackedJob.objects.values_list("task_id", flat=True))


def test_the_record_has_the_message_as_it_was_sent(local, key, reaches):
    arguments = [key, ["ok"]]
    result = tasks.play.apply_async(
        arguments, compression="gzip", priority=3, countdown=5, headers={"mine": 1}
    )
    arguments[1].append("changed after the send")
    record = reaches(local, result, "queued")
    envelope = local.runtime.codec.load(record.message)
    assert (envelope.payload()[0], envelope.compression, envelope.headers["mine"]) == (
        [key, ["ok"]],
        "gzip",
        1,
    )
    assert (record.queue, record.priority) == (local.queue, 3)
    assert TrackedJob.objects.get().due == pytest.approx(time.time() + 5, abs=60)


@pytest.mark.parametrize("settings", [{"TRACK": False}, {"TRACK": ["other.*"]}, {"TRACK_EXCEPT": "pl*"}])
def test_a_job_that_is_not_tracked_is_sent_as_ever(make_site, settings, key):
    with make_site("memory://", retrykit=settings) as site, site.app.connection_for_write() as broker:
        tasks.play.delay(key, ["ok"])
        assert "retrykit_sequence" not in broker.default_channel.basic_get(site.queue).headers
        assert site.runtime.update_buffer is None


def test_a_rollback_leaves_the_record_of_a_job_that_was_sent_all_the_same(local, key, reaches):
    with CaptureQueriesContext(connection) as queries, transaction.atomic():
        result = tasks.play.delay(key, ["ok"])
        transaction.set_rollback(True)
    assert [each["sql"] for each in queries] == ["BEGIN", "ROLLBACK"]
    reaches(local, result, "queued")


def test_on_sqlite_a_transaction_that_reads_sends_and_writes_is_not_disturbed(local, key, reaches):
    with transaction.atomic():
        assert not tracked()
        result = tasks.play.delay(key, ["ok"])
        until(lambda: buffer_of(local.runtime).failing_since)  # the thread has tried all the while
        for _ in range(1000):
            Mark.objects.all().delete()
    reaches(local, result, "queued")


def test_from_async_code_and_from_a_forked_process(local, key, reaches):
    async def view():
        return tasks.play.delay(key, ["ok"])

    reaches(local, asyncio.run(view()), "queued")
    connection.close()
    if (child := os.fork()) == 0:
        try:
            tasks.play.apply_async((key, ["ok"]), task_id="forked")
            until(lambda: "forked" in tracked())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert "forked" in tracked()


def test_in_a_test_case_the_record_is_rolled_back_and_no_query_is_counted(local, key):
    atomics = TestCase._enter_atomics()
    try:
        threads = threading.active_count()
        with CaptureQueriesContext(connection) as queries:
            result = tasks.play.delay(key, ["ok"])
        assert (len(queries), tracked(), threading.active_count() <= threads) == (0, {result.id}, True)
    finally:
        TestCase._rollback_atomics(atomics)
    assert not tracked()


def test_a_test_with_no_database_writes_nothing(local, key, django_db_blocker, caplog):
    with django_db_blocker.block():
        tasks.play.delay(key, ["ok"])
    assert (buffer_of(local.runtime).take_all(), tracked(), caplog.messages) == ([], set(), [])


@pytest.mark.slow
def test_a_database_that_hangs_delays_no_send_and_the_buffer_is_bounded(make_site, key, monkeypatch):
    monkeypatch.setattr(update_buffer, "MOST_UPDATES", 50)
    with servers.PostgreSQL() as server, make_site("memory://", server.database()):
        with server.frozen():
            sent = [tasks.play.delay(key, ["ok"]).id for _ in range(600)]
        until(lambda: tracked() >= set(sent[-50:]))
        assert len(tracked()) <= 100


@pytest.mark.slow
def test_a_script_that_sends_and_exits(make_site, key):
    with make_site() as site:
        script = (
            "import django; django.setup(); from tests.project import app, tasks; tasks.play.delay('', [])"
        )
        assert site.spawn("-c", script).process.wait(60) == 0
        assert len(tracked()) == 1


def test_a_soft_time_limit_gets_through(local, key, monkeypatch):
    def interrupted(*_):
        raise EncodeError(SoftTimeLimitExceeded())

    monkeypatch.setattr("celery_retrykit.messages.recorder.encode", interrupted)
    with pytest.raises(SoftTimeLimitExceeded):
        tasks.play.delay(key, ["ok"])


def test_a_message_that_the_database_cannot_take_blocks_no_other(local, key, monkeypatch, reaches):
    store = local.runtime.database.tracked
    write = store.write

    def limited(writes):
        if any(len(each.message) > 2**20 for each in writes):
            raise OperationalError(2006, "MySQL server has gone away")
        write(writes)

    monkeypatch.setattr(store, "write", limited)
    monkeypatch.setattr(update_buffer, "_AFTER_ERROR", 0.05)
    tasks.play.delay(key, ["x" * 2**21])
    reaches(local, tasks.play.delay(key, ["ok"]), "queued")
