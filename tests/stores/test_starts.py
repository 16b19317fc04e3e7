"""Start marks and the list of workers, in each store."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.copies import key_of_copies
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.work import Ending
from celery_retrykit.stores.starts import StartMark, TakenBack, Unacked
from celery_retrykit.tracking import heartbeat
from celery_retrykit.tracking.crashes import clear_up_after, report_crash, worker_died
from celery_retrykit.tracking.heartbeat import Heartbeat
from tests.formats.test_formats import load_redis
from tests.project import tasks
from tests.support import servers

MARK = StartMark("key", "worker", "token", b"\xff\x00message")


@pytest.fixture(params=["redis", "sqlite", "postgresql", "mariadb"])
def runtime(request, make_site):
    with make_site(*(("redis", None) if request.param == "redis" else ("memory://", request.param))) as site:
        yield site.runtime


def test_a_mark_from_its_start_to_its_removal(runtime):
    starts, copy = runtime.starts, replace(MARK, token="other", worker="another")
    assert [starts.begin(MARK), starts.begin(MARK), starts.begin(copy)] == [True, True, False]
    assert [(mark.key, mark.message) for mark in starts.running("worker", 9)] == [("key", MARK.message)]
    starts.end("key", "worker")
    assert (starts.running("worker", 9), starts.begin(copy), starts.crash(MARK)) == ([], False, False)
    assert (starts.close(["key"], "worker", 0), starts.has("key"), starts.crash(MARK)) == (
        set(),
        False,
        False,
    )


def test_an_end_that_is_written_before_its_start(runtime):
    runtime.starts.end("key", "worker")
    assert (runtime.starts.begin(MARK), runtime.starts.running("worker", 9)) == (False, [])


def test_a_worker_learns_that_its_job_was_taken_for_crashed(runtime):
    starts = runtime.starts
    assert (starts.begin(MARK), starts.crash(MARK), starts.running("worker", 9)) == (True, True, [])
    starts.end("key", "worker")
    assert [starts.close(["key", "other"], "worker", seconds) for seconds in (60, 0)] == [{"key"}] * 2
    assert (starts.has("key"), starts.has("other")) == (True, False)


def test_a_worker_is_listed_for_as_long_as_it_has_a_mark(runtime):
    workers = runtime.workers
    runtime.starts.begin(MARK)
    workers.forget("worker")
    assert [workers.beat("own"), workers.beat("own")] == [{"own": n, "worker": 0} for n in (1, 2)]
    runtime.starts.end("key", "worker")
    workers.forget("worker")
    workers.connect("own")
    assert (workers.beat("own"), workers.connected(["own", "worker"])) == ({"own": 3}, {"own"})


@pytest.mark.parametrize(("name", "is_judged"), [("1", True), ("1:0badf00d", False)])
def test_who_is_called_dead(runtime, monkeypatch, name, is_judged):
    """Not a worker of another environment, and one that is connected only after a long time."""
    monkeypatch.setattr(heartbeat, "DEAD_AFTER", 0)
    dead = []
    beat = Heartbeat(runtime.workers, "own", runtime.scope, dead.append)
    runtime.workers.beat(name)
    monkeypatch.setattr(runtime.workers, "connected", set)
    for _ in range(3):
        beat()
    assert dead == []
    monkeypatch.setattr(heartbeat, "DEAD_THOUGH_CONNECTED_AFTER", 0)
    beat()
    assert dead == [name] * is_judged


def test_the_acknowledgement_is_part_of_the_mark(make_site):
    with servers.Redis() as redis, make_site(redis.url, None) as site:
        starts, unacked = site.runtime.starts, Unacked("tag", "unacked", "unacked_index", "connected")
        redis.client.set("connected", 1)
        with pytest.raises(TakenBack):
            starts.begin(MARK, unacked)
        redis.client.hset("unacked", "tag", "message")
        redis.client.zadd("unacked_index", {"tag": 1})
        with redis.full():
            assert [starts.begin(MARK, unacked), starts.begin(MARK, unacked)] == [True, True]
        assert not redis.client.exists("unacked", "unacked_index")
        redis.client.flushall()  # the worker has the only copy now
        assert starts.begin(MARK, unacked)


def test_a_damaged_mark_gets_a_row_with_its_bytes(local):
    local.runtime.starts.begin(MARK)
    assert clear_up_after(local.runtime, "worker")
    (row,) = local.rows()
    assert (row.reason, local.runtime.failures.message(row.job_id).endswith(MARK.message)) == (
        "undecodable",
        True,
    )


def test_a_withdrawn_crash_is_reopened_only_by_a_later_attempt(local):
    envelope = compose(tasks.play, "id", ("key", ["ok"]), {})
    envelope = envelope.with_headers(envelope.header())
    report_crash(local.runtime, envelope, worker_died())
    rows.withdraw_crash(local.runtime, envelope.header())
    statuses = []
    for attempts in (1, 2):
        ending = Ending(status="failed", reason="crashed", error=worker_died(), attempts=attempts)
        rows.record(local.runtime, envelope, ending)
        statuses += [row.status for row in local.rows()]
    assert statuses == ["resolved", "failed"]


def test_the_stored_format(make_site):
    sample = Path(__file__).parents[1] / "formats/3/start_marks.json"
    with servers.Redis() as redis, make_site(redis.url, None, retrykit={"KEY_PREFIX": "sample"}) as site:
        load_redis(redis.client, sample)
        (mark,) = site.runtime.starts.running("4711", 9)
        envelope = site.runtime.codec.load(mark.message)
        assert key_of_copies(envelope, envelope.header()) == mark.key
        assert f"sample:start:{mark.key}" in json.loads(sample.read_text())
        assert clear_up_after(site.runtime, "4711")
        assert (site.row("begun").reason, site.runtime.starts.running("4711", 9)) == ("crashed", [])
