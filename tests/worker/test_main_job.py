"""A job's life on a real worker, on each broker."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from tests.project import tasks
from tests.support import ledger

SETTINGS = {"POLICIES": {"two": {"max_attempts": 2, "backoff": "100ms"}}, "TASKS": {"by.*": "two"}}


@pytest.fixture(scope="module", params=["redis", "rabbitmq", "quorum", "sqs", "sentinel", "cluster"])
def site(request, make_site):
    with make_site(request.param, retrykit=SETTINGS) as site:
        site.main = site.worker(queues=["hooks", "retries"])
        yield site
        assert site.main.alive()


def attempts(key):
    return [run["attempt"] for run in ledger.read(key)]


def test_a_policy_in_settings_a_row_and_a_requeue(site, key):
    result = tasks.by_settings.delay(key, ["fail", "fail", "ok"])
    with pytest.raises(OSError, match="boom"):
        result.get(timeout=30)
    job = site.job(result.id)
    assert (job.task_name, job.queue, job.reason, job.attempts) == ("by.settings", site.queue, "exhausted", 2)
    assert (job.exception_type, job.exception_message) == ("builtins.OSError", "boom")
    assert "in perform" in job.traceback

    assert job.requeue()
    assert site.app.AsyncResult(result.id).get(timeout=30) == "done"  # not the old error
    history = site.row(result.id, "resolved").history
    assert [event["event"] for event in history] == ["attempt", "attempt", "gave_up", "requeued", "resolved"]
    assert attempts(key) == [1, 2, 1]
    assert [run["retries"] for run in ledger.read(key)] == [0, 1, 0]


def test_one_log_line_for_each_retry_and_for_giving_up(site, key):
    result = tasks.play.delay(key, ["fail"])
    site.ended(result)
    assert re.findall(rf"\] play\[{result.id}\]: (.*)", site.main.log()) == [
        "attempt 1 of 3 failed, retry in 50 ms: OSError: boom",
        "attempt 2 of 3 failed, retry in 50 ms: OSError: boom",
        "attempt 3 of 3 failed, giving up (exhausted): OSError: boom",
    ]


def test_other_jobs_run_while_a_retry_waits(site, key):
    waiting = tasks.play.delay(key, ["later:4s", "ok"])
    site.until(lambda: site.state(waiting) == "RETRY")
    site.ended(tasks.plain.delay(1, f"{key}.other"))
    assert site.ended(waiting) == "done"
    first, second = ledger.read(key)
    assert first["at"] < ledger.read(f"{key}.other")[0]["at"] < second["at"]
    assert second["at"] - first["at"] >= 4


def test_mutation(site, key):
    row = site.row(tasks.mutate.delay(key, [1, 2, 3]).id)
    assert [run["items"] for run in ledger.read(key)] == [[1, 2, 3]] * 3
    assert site.runtime.codec.load(site.runtime.failures.message(row.job_id)).payload()[0] == [key, [1, 2, 3]]


def requeued_runs(site, key, *extra, **options):
    result = tasks.play.apply_async((key, ["fail", "giveup", "ok"], *extra), **options)
    site.job(result.id).requeue()
    site.row(result.id, "resolved")
    assert attempts(key) == [1, 2, 1]
    return ledger.read(key)


def test_types(site, key):
    values = (Decimal("19.90"), uuid4(), datetime(2026, 3, 1, 12, tzinfo=UTC), b"\xff\x00")
    assert {run["extra"] for run in requeued_runs(site, key, *values)} == {repr(values)}


def test_serializer_and_compression(site, key, monkeypatch):
    monkeypatch.setattr("kombu.serialization.loads", None)  # this process must not open it
    runs = requeued_runs(site, key, {1: (2, 3)}, serializer="pickle", compression="gzip")
    assert {(run["extra"], run["compression"]) for run in runs} == {("({1: (2, 3)},)", "application/x-gzip")}


def test_route_and_masks(site, key):
    options = {"queue": "hooks", "priority": 6, "headers": {"tenant": "acme"}, "kwargsrepr": "hidden"}
    for run in requeued_runs(site, key, **options):
        assert (run["route"]["routing_key"], run["route"]["priority"]) == ("hooks", 6)
        assert run["kwargsrepr"] == "hidden"
        assert run["headers"].items() >= {("tenant", "acme")}
        assert "retrykit_arrival" not in run["headers"]


def test_retries_use_the_retry_queue_and_a_requeue_the_first_one(site, key):
    result = tasks.moved.delay(key, ["fail", "fail", "fail", "ok"])
    job = site.job(result.id)
    assert job.queue == site.queue
    job.requeue()
    site.row(result.id, "resolved")
    assert [run["route"]["routing_key"] for run in ledger.read(key)] == [
        site.queue,
        "retries",
        "retries",
        site.queue,
    ]


def test_chain(site, key):
    result = chain(tasks.plain.s(1), tasks.step.s(key, ["giveup", "ok"]), tasks.plain.s(key=f"{key}.tail"))()
    site.ended(result.parent)
    site.job(result.parent.id).requeue()
    assert site.state(result) != "FAILURE"
    site.until(lambda: ledger.read(f"{key}.tail"))
    assert site.ended(result) == [1, "done"]
    site.row(result.parent.id, "resolved")


def test_groups_and_chords_wait_for_retries(site, key):
    members = [tasks.play.s(f"{key}{n}", ["fail"] * n + ["ok"]) for n in range(3)]
    assert chord(group(members), tasks.plain.s())().get(timeout=30) == ["done"] * 3


def test_a_member_that_gives_up_fails_its_chord(site, key):
    result = chord([tasks.play.s(key, ["fail"]), tasks.plain.s(1)], tasks.plain.s())()
    assert isinstance(site.ended(result), ChordError)


@pytest.mark.parametrize("inside_a_chain", [False, True])
@pytest.mark.parametrize("action", ["requeue", "discard"])
def test_hold_chord(site, key, action, inside_a_chain):
    member = tasks.holding.s(key, ["giveup", "ok"]).set(task_id=key)
    result = chord(
        [member | tasks.plain.s() if inside_a_chain else member, tasks.plain.s(1)], tasks.plain.s()
    )()
    site.ended(site.app.AsyncResult(key))
    site.ended(tasks.plain.delay(0))
    assert site.state(result) == "PENDING"
    assert getattr(site.job(key), action)()
    if action == "requeue":
        assert site.ended(result) == ["done", 1]
    else:
        assert isinstance(site.ended(result), ChordError)
        assert attempts(key) == [1]


def test_stale_error(site, key):
    result = tasks.play.delay(key, ["fail:503"] * 3 + ["fail:429"])
    site.ended(result)
    site.job(result.id).requeue()
    row = site.row(result.id, "failed", generation=1)
    assert (row.exception_message, row.attempts) == ("429", 3)
    assert [event["message"] for event in row.history if event["event"] == "gave_up"] == ["503", "429"]


def test_a_reused_task_id_gets_its_own_row(site, key):
    for _ in range(2):
        tasks.play.apply_async((key, ["giveup"]), task_id=key)
    site.until(lambda: len(site.rows(key)) == 2)


def test_signals_and_errbacks_fire_once_each_with_the_traceback(site, key):
    result = tasks.play.apply_async((key, ["fail"]), link_error=tasks.errback.s(key))
    site.until(lambda: len(ledger.read(f"{result.id}.signals")) == 3)
    signals = ledger.read(f"{result.id}.signals")
    assert [signal["signal"] for signal in signals] == ["retry", "retry", "failure"]
    assert all("in perform" in signal["traceback"] for signal in signals)
    assert [entry["error"] for entry in ledger.read(f"{key}.errback")] == ["OSError"]


def test_context_history_and_state(site, key):
    site.ended(tasks.remember.delay(key))
    runs = ledger.read(key)
    assert [run["total"] for run in runs] == ["Decimal('0.10')", "Decimal('0.20')", "Decimal('0.30')"]
    assert [run["last"] for run in runs] == ["None", "OSError('boom 1')", "OSError('boom 2')"]
    assert [run["is_last"] for run in runs] == [False, False, True]
    assert runs[2]["history"] == [[1, "builtins.OSError", "boom 1"], [2, "builtins.OSError", "boom 2"]]
    assert len({run["first"] for run in runs}) == 1


def test_state_past_its_limit_keeps_the_job(site, key):
    row = site.row(tasks.remember.delay(key, filler=20_000).id)
    assert "16 KiB" in row.exception_message
    assert "boom 1" in row.traceback


@pytest.mark.parametrize(
    ("task", "step"), [(tasks.play, "discard"), (tasks.dropping, "fail")], ids=["Discard", "policy"]
)
def test_discarding_fails_the_job_and_leaves_no_row(site, key, task, step):
    result = task.delay(key, [step])
    site.ended(result)
    assert site.state(result) == "FAILURE"
    assert site.rows(result.id) == []


@pytest.mark.parametrize(
    ("how", "runs", "state"),
    [
        ("raised_limit", 7, "FAILURE"),
        ("plain", 2, "FAILURE"),  # the limit above has not leaked
        ("catch_all", 4, "FAILURE"),
        ("no_throw", 2, "SUCCESS"),
        ("ignored", 2, "SUCCESS"),
        ("caught", 2, "SUCCESS"),
    ],
)
def test_self_retry(site, key, how, runs, state):
    result = tasks.manual.delay(key, how)
    site.ended(result)
    assert (len(ledger.read(key)), site.state(result)) == (runs, state)
    assert [row.reason for row in site.rows(result.id)] == ["exhausted"] * (state == "FAILURE")


def test_self_retry_with_new_arguments(site, key):
    assert site.ended(tasks.manual.delay(key, "new_arguments")) == "done"
    assert [(run["number"], run["priority"] or 0) for run in ledger.read(key)] == [(0, 0), (1, 3)]


@pytest.mark.parametrize("task", [tasks.mixin_first, tasks.mixin_last], ids=["first", "last"])
def test_a_mixins_transaction_does_not_roll_back_the_row(site, key, task):
    result = task.delay(key, ["fail"])
    assert site.row(result.id).attempts == len(ledger.read(f"{key}.mixin")) == 3
    assert bool(ledger.read(f"{result.id}.accepted")) == (task.name == "mixin_first")  # its own Request class


def test_hooks_see_the_states_and_a_broken_one_loses_nothing(site, key):
    result = tasks.hooked.delay(key, ["fail"])
    assert site.row(result.id).exception_message == "boom"
    assert [entry.get("state") for entry in ledger.read(f"{result.id}.hooks")][:2] == ["RETRY", "RETRY"]


@pytest.mark.parametrize("how", ["before_start", "bare_retry"])
def test_failures_outside_the_body_get_a_row(site, key, how):
    assert site.row(tasks.hooked.delay(key, [how]).id).reason == "not_retryable"


def test_a_message_sent_before_its_task_was_a_retry_task(site, key):
    headers = {"task": "play", "id": key, "retries": 1}
    with site.app.producer_or_acquire() as producer:
        producer.publish([[key, ["fail"]], {}, {}], headers=headers, exchange="", routing_key=site.queue)
    assert site.row(key).attempts == 3
    assert attempts(key) == [2, 3]


def test_message_protocol_1(site, key):
    body = {"task": "play", "id": key, "args": [key, ["fail", "giveup", "ok"]], "kwargs": {}}
    with site.app.producer_or_acquire() as producer:
        producer.publish(body, exchange="", routing_key=site.queue)
    site.job(key).requeue()
    site.row(key, "resolved")
    assert attempts(key) == [1, 2, 1]


def test_handlers_listeners_and_recovery(site, key):
    result = tasks.handled.delay(key, ["fail", "snooze:50ms", "bad", "later"])
    assert site.ended(result) == "fallback"
    assert site.row(result.id, "recovered").reason == "exhausted"
    assert attempts(key) == [1, 2, 2, 3]
    assert [entry["attempt"] for entry in ledger.read(f"{key}.errors")] == [1, 2, 3]
    assert [entry["event"][3:] for entry in ledger.read(f"{result.id}.events")] == [
        *("start", "error", "retry", "error", "retry", "error", "give_up", "close")
    ]


def test_a_recover_that_raises_leaves_a_row_with_both_errors(site, key):
    row = site.row(tasks.handled.delay(key, ["giveup"], "fail:second").id)
    assert row.exception_message == "enough"
    assert "OSError: second" in row.traceback


def test_snoozing_is_bounded(site, key):
    result = tasks.handled.delay(key, ["snooze:300ms"])
    assert site.row(result.id, "recovered").reason == "held_too_long"
    assert set(attempts(key)) == {1}


def test_a_durable_call_goes_on_from_attempt_2(site, key):
    assert tasks.sync(key, ["fail", "fail", "ok"], [1, 2]) is None
    site.until(lambda: attempts(key) == [1, 2, 3])
    runs = ledger.read(key)
    assert {run["items"] for run in runs} == {"[1, 2]"}
    assert runs[0]["pid"] != runs[1]["pid"]


@pytest.mark.parametrize("name", ["method", "class_inside", "class_outside", "static"])
def test_durable_methods(site, key, name):
    getattr(tasks.Special(), name)(key, ["fail", "ok"])
    site.until(lambda: attempts(key) == [1, 2])
    assert {run["owner"] for run in ledger.read(key)} == {"Special"}


def test_a_parameter_added_to_a_durable_function(site, key):
    site.ended(site.app.send_task("tests.project.tasks.sync_later", (key, ["ok"])))
    assert [(run["added"], run["optional"]) for run in ledger.read(key)] == [(None, "default")]
