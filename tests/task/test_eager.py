"""RetryTask without a worker: its options, eager mode, and the helpers for users' tests."""

import json
import time
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest
from django.db import transaction
from django.test import override_settings

from celery_retrykit import (
    PolicyError,
    RequeueError,
    RetriesExhausted,
    RetryPolicy,
    RetryTask,
    current_context,
)
from celery_retrykit.diagnosis.checks import problems, warnings_for
from celery_retrykit.jobs import rows
from celery_retrykit.messages import publisher
from celery_retrykit.messages.header import Header, task_digest
from celery_retrykit.messages.work import Ending
from celery_retrykit.testing import run_task
from django_retrykit.models import FailedJob
from tests.project import tasks
from tests.support import ledger


@pytest.fixture
def eager(local):
    local.app.conf.task_always_eager = True
    return local


@pytest.mark.long
def test_a_thousand_attempts(eager, key):
    with override_settings(RETRYKIT={"TASKS": {"play": {"max_attempts": 1000, "backoff": "1h"}}}):
        result = tasks.play.delay(key, ["fail"])
    assert isinstance(result.result, OSError)
    job = FailedJob.objects.get()
    assert (job.attempts, job.reason, len(ledger.read(key))) == (1000, "exhausted", 1000)
    assert [event["number"] for event in job.history[:-1]] == [1, *range(982, 1001)]
    sizes = [len(run["headers"]["retrykit"]) for run in ledger.read(key)]
    assert sizes[-1] < sizes[30] + 100


def test_errors_propagate_only_at_the_end(eager, key):
    eager.app.conf.task_eager_propagates = True
    assert tasks.play.delay(key, ["fail", "ok"]).get() == "done"
    with pytest.raises(tasks.NeedsTwo):
        tasks.odd.delay("needs_two")
    assert FailedJob.objects.get().attempts == 2


def test_arguments_are_fresh_and_a_requeue_runs_in_place(eager, key):
    tasks.mutate.delay(key, [1, 2, 3])
    assert FailedJob.objects.all().requeue() == 1
    assert [run["items"] for run in ledger.read(key)] == [[1, 2, 3]] * 6
    assert FailedJob.objects.values_list("status", "generation").get() == ("failed", 1)


def test_arguments_with_no_encoding_still_run_and_get_a_row(local, key):
    assert tasks.play.apply((key, ["fail"], object())).failed()
    assert FailedJob.objects.get().attempts == 3


def test_skipped_waits_count_toward_the_limits(eager, key, retrykit):
    with override_settings(RETRYKIT={"TASKS": {"play": {"max_elapsed": "150m", "backoff": "1h"}}}):
        run = retrykit.run(tasks.play, key, ["fail"])
        assert (run.outcome, run.attempts, run.waits, run.reason) == ("failed", 3, [3600, 3600], "exhausted")
        tasks.play.apply_async((key, ["fail"]), expires=5400)
    assert sorted(FailedJob.objects.values_list("reason", "attempts")) == [("exhausted", 3), ("expired", 2)]


@pytest.mark.parametrize(
    ("task", "script", "outcome", "attempts", "result"),
    [
        (tasks.play, ["fail", "snooze:1h", "ok"], "succeeded", 2, "done"),
        (tasks.play, ["discard"], "discarded", 1, None),
        (tasks.handled, ["bad"], "recovered", 3, "fallback"),
        (tasks.sync, ["fail"], "failed", 3, None),
    ],
    ids=["succeeded", "discarded", "recovered", "durable"],
)
def test_the_fixture_gives_the_outcome(local, key, retrykit, task, script, outcome, attempts, result):
    run = retrykit.run(task, key, script)
    assert (run.outcome, run.attempts, run.result) == (outcome, attempts, result)


def test_bad_results(local, key, retrykit):
    policy = {"max_attempts": 2, "retry_on_result": tasks.is_bad}
    with override_settings(RETRYKIT={"TASKS": {"play": policy}}):
        error = retrykit.run(tasks.play, key, ["fail", "bad"]).error
    assert (type(error), error.result) == (RetriesExhausted, "bad")
    with override_settings(RETRYKIT={"TASKS": {"play": policy | {"fail_on_result": False}}}):
        assert retrykit.run(tasks.play, key, ["bad"]).result == "bad"
    with override_settings(RETRYKIT={"TASKS": {"play": {"retry_on_result": lambda result: 1 / 0}}}):
        run = retrykit.run(tasks.play, key, ["ok"])
    assert (run.outcome, run.attempts, type(run.error)) == ("failed", 1, ZeroDivisionError)


def test_a_class_with_handlers_as_methods(local, retrykit):
    class Pay(RetryTask):
        name = "pay"
        policy = RetryPolicy(max_attempts=2)

        def run(self, exc):
            current_context().retry_later("1m")

        def on_error(self, error, /, exc):
            current_context().state["told"] = exc
            raise RuntimeError("changes nothing")

        def recover(self, error, /, exc):
            return self.name, exc

    run = retrykit.run(local.app.register_task(Pay), exc="mine")
    assert (run.result, run.waits, run.state) == (("pay", "mine"), [60], {"told": "mine"})


def test_direct_and_recursive_calls_are_plain(local, retrykit):
    @local.app.task(base=RetryTask, shared=False, policy={"max_attempts": 2})
    def countdown(number):
        calls.append((number, current_context().attempt))
        return countdown(number - 1) if number else 1 / 0

    calls = []
    with pytest.raises(ZeroDivisionError):
        countdown(0)
    assert retrykit.run(countdown, 1).attempts == 2
    assert calls == [(0, 1), (1, 1), (0, 1), (1, 2), (0, 2)]
    with pytest.raises(RuntimeError, match="only inside"):
        current_context()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (
            {"autoretry_for": (OSError,), "max_retries": 5, "retry_backoff": 2, "policy": "default"},
            "'max_attempts': 6, 'retry_on': ['OSError']",
        ),
        ({"retry_backoff": True, "policy": {}}, "'type': 'exponential'"),
        ({"max_retries": 3, "policy": "default"}, "ambiguous"),
        ({"max_attempts": 3}, "Write policy={'max_attempts': 3}"),
        ({"polcy": "webhooks"}, "Did you mean 'policy'"),
        ({"retry_policy": "webhooks"}, "Name the option 'policy'"),
    ],
)
def test_options_that_would_be_ignored_are_refused(local, options, says):
    with pytest.raises(PolicyError) as caught:
        local.app.task(base=RetryTask, shared=False, lazy=False, **options)(tasks.is_bad)
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"policy": "default"}, "Add base=RetryTask"),
        (
            {"base": RetryTask, "recover": lambda error: 1},
            "recover: it is called with the error and the task's arguments: (exc, result)",
        ),
    ],
)
def test_mistakes_that_are_found_at_start(local, options, says):
    local.app.task(shared=False, lazy=False, **options)(tasks.is_bad)
    assert [says in str(problem) for problem in problems(local.app)] == [True]


def test_unlikely_settings_get_a_warning(local):
    with override_settings(RETRYKIT={"TASKS": {"mutat": "default"}, "RETENTION": 30}):
        assert [fix[:22] for _, fix in warnings_for(local.app)] == [
            "Did you mean 'mutate'?",
            "A bare number is secon",
        ]


def test_delay_on_commit(eager, key):
    with transaction.atomic():
        tasks.play.delay_on_commit(key, ["ok"])
        assert ledger.read(key) == []
    assert len(ledger.read(key)) == 1


def test_clock_change(monkeypatch):
    class HalfAMinuteBeforeSummerTime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime(2026, 3, 29, 0, 59, 30, tzinfo=UTC).astimezone(tz)

    monkeypatch.setattr(publisher, "datetime", HalfAMinuteBeforeSummerTime)
    assert publisher.eta_in(60) == "2026-03-29T01:00:30+00:00"


def test_a_requeue_waits_for_the_commit_and_a_rollback_undoes_it(eager, key):
    tasks.play.delay(key, ["giveup", "ok"])
    with transaction.atomic():
        FailedJob.objects.get().requeue()
        transaction.set_rollback(True)
    assert (FailedJob.objects.get().status, len(ledger.read(key))) == ("failed", 1)


def test_a_requeue_with_other_arguments(eager, key):
    tasks.step.delay(1, key, script=["giveup", "ok"])
    job = FailedJob.objects.get()
    with pytest.raises(RequeueError, match="missing a required argument"):
        job.requeue(args=[])
    with pytest.raises(RequeueError, match="cannot be changed"):
        job.requeue(args=[object(), key])
    assert job.requeue(args=[Decimal("1.50"), key], by="ops")
    assert (job.status, job.history[2]["changed"], job.history[2]["by"]) == ("resolved", ["previous"], "ops")
    assert not job.requeue()


def test_a_stale_duplicate_cannot_reopen_a_row(eager, key):
    tasks.play.delay(key, ["giveup", "ok"])
    job = FailedJob.objects.get()
    stale = eager.runtime.codec.load(bytes(job.message))
    job.requeue()
    rows.record(
        eager.runtime, stale, Ending(status="failed", reason="exhausted", error={"type": "X", "message": ""})
    )
    assert FailedJob.objects.get().status == "resolved"


def test_only_force_sends_a_requeued_job_again(local, key):
    tasks.play.apply((key, ["giveup"]))
    job = FailedJob.objects.get()
    assert [job.requeue(), job.requeue(), job.requeue(force=True), job.discard(), job.discard()] == [
        1,
        0,
        1,
        1,
        0,
    ]


def test_rows_work_without_time_zones(local, key):
    with override_settings(USE_TZ=False):
        tasks.play.apply((key, ["giveup"]))
        assert abs(local.rows()[0].failed_at.timestamp() - time.time()) < 60


@pytest.mark.parametrize("raw", [None, 5, "", "{", "[]", '{"job": "../x", "task": 1}', b"\xff"])
def test_an_unreadable_header_starts_afresh(raw):
    assert Header.read(raw, "id").generation == 0


def test_a_newer_header_keeps_what_can_be_read():
    header = Header.read(
        f'{{"v": 7, "job": "a", "task": "{task_digest("id")}", "generation": 2, "held": [], "new": 1}}', "id"
    )
    assert (header.job, header.generation, header.held) == ("a", 2, 0)
    assert '"new":1' in header.dump()
    assert Header.read(header.dump(), "a task that inherited the header").job != "a"


def test_a_newer_header_keeps_its_version_and_what_cannot_be_read():
    fields = {"v": 7, "job": "a", "task": task_digest("id"), "new": 1, "home": "elsewhere"}
    header = Header.read(json.dumps(fields), "id")
    assert json.loads(header.but(crashes=1).dump()) == fields | {"crashes": 1}
    assert "elsewhere" not in header.but(home=None).dump()
    assert json.loads(header.requeued(generation=1).dump()).items() >= {
        ("v", 7),
        ("new", 1),
        ("generation", 1),
    }


def test_a_policy_with_no_limit_does_not_spin_for_ever(eager, monkeypatch):
    monkeypatch.setattr("celery_retrykit.task.eager.MOST_ATTEMPTS", 30)
    monkeypatch.setattr("celery_retrykit.execution.local.MOST_RUNS", 60)
    with override_settings(RETRYKIT={"POLICIES": {"default": {"max_attempts": None}}}):
        assert isinstance(tasks.by_settings.delay(uuid4().hex, ["fail"]).result, OSError)
        assert FailedJob.objects.values_list("reason", "attempts").get() == ("exhausted", 30)
        assert tasks.by_settings.delay(uuid4().hex, ["snooze:0"]).failed()
        with pytest.raises(RuntimeError, match="still retrying"):
            run_task(tasks.by_settings, uuid4().hex, ["fail"])


def test_an_option_of_the_tasks_own_named_durable(make_site, key):
    with make_site() as site:
        options = {"base": RetryTask, "shared": False, "lazy": False, "durable": True}
        task = site.app.task(policy={"max_attempts": 1, "breaker": {"key": "value"}}, **options)(tasks.refuse)
        assert problems(site.app) == []
        task.apply((1,))
        assert FailedJob.objects.get().parameters == ["value"]


def test_a_header_that_json_cannot_hold_does_not_stop_the_row(local, key):
    tasks.play.apply((key, ["giveup"]), headers={"odd": object()})
    assert FailedJob.objects.get().reason == "gave_up"


def test_the_call_of_every_mixin_runs(local, retrykit):
    class Plain(RetryTask):
        pass

    class Noting(RetryTask):
        def __call__(self, *args):
            return "noted", super().__call__(*args)

    task = local.app.task(base=type("Both", (Plain, Noting), {}), shared=False)(tasks.is_bad)
    assert task("bad") == retrykit.run(task, "bad").result == ("noted", True)
