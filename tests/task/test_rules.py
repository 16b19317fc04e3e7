"""A rule is obeyed whatever the reason to give up, or else it is refused."""

import ast

import pytest
from celery.exceptions import MaxRetriesExceededError, WorkerLostError
from django.test import override_settings

from celery_retrykit import (
    GiveUp,
    HeldTooLong,
    JobExpired,
    PolicyError,
    RetriesExhausted,
    RetryContext,
    RetryPolicy,
    RetryTask,
    Snooze,
    StateError,
)
from celery_retrykit.policy.decision import Again, Failure, Stop, decide
from tests.project import tasks


@pytest.mark.parametrize(
    ("error", "task", "arguments", "options"),
    [
        (JobExpired, tasks.play, [["ok"]], {"expires": -1}),
        (JobExpired, tasks.play, [["later:1h"]], {"expires": 60}),
        (HeldTooLong, tasks.play, [["snooze:4d"]], {}),
        (RetriesExhausted, tasks.play, [["bad"]], {}),
        (GiveUp, tasks.play, [["giveup"]], {}),
        (StateError, tasks.remember, [20_000], {}),
        (MaxRetriesExceededError, tasks.retries_with, [{"max_retries": 0}], {}),
    ],
)
@pytest.mark.parametrize(("action", "rows"), [("discard", 0), ("give_up", 1)])
def test_each_reason_to_give_up(local, key, error, task, arguments, options, action, rows):
    policy = {"max_attempts": 2, "retry_on_result": tasks.is_bad, "rules": [{"on": error, "action": action}]}
    with override_settings(RETRYKIT={"TASKS": {task.name: policy}}):
        assert task.apply((key, *arguments), **options).failed()
    assert len(local.rows()) == rows


@pytest.mark.parametrize(
    ("rule", "crashes", "decision"),
    [
        ({"action": "discard"}, 0, Stop("crashed", discard=True)),
        ({"action": "discard"}, 2, Stop("crashed", discard=True)),
        ({"action": "give_up"}, 0, Stop("crashed")),
        ({"backoff": 7}, 0, Again(7, rule=0)),
        ({"backoff": 7}, 2, Stop("crashed")),
    ],
)
def test_crashes(rule, crashes, decision):
    context = RetryContext(RetryPolicy(rules=[{"on": WorkerLostError, **rule}]), "task", 0)
    context.crashes = crashes
    assert (
        decide(context, Failure(WorkerLostError(), crashed=True), now=0, rng=None, on_fault=None) == decision
    )


@pytest.mark.parametrize("rule", [{"on": JobExpired}, {"on": Snooze, "action": "discard"}])
def test_a_rule_that_could_not_be_obeyed_is_refused(rule):
    with pytest.raises(PolicyError, match="would be ignored"):
        RetryPolicy(rules=[rule]).loaded()


@pytest.mark.parametrize(("max_attempts", "runs"), [(3, 3), (9, 9)])
def test_max_retries_agrees_with_the_policy(local, retrykit, key, max_attempts, runs):
    with override_settings(RETRYKIT={"TASKS": {"falls_back": {"max_attempts": max_attempts}}}):
        run = retrykit.run(tasks.falls_back, key)
    assert (run.result, run.attempts) == ("fallback", runs)


@pytest.mark.parametrize(
    ("options", "attempts"),
    [
        ({"retry_backoff": 10, "retry_kwargs": {"max_retries": 5}}, 1),
        ({"autoretry_for": (ValueError,), "retry_kwargs": {"max_retries": 5}}, 6),
        ({"autoretry_for": (ValueError,), "dont_autoretry_for": (Exception,)}, 1),
    ],
)
def test_the_equivalent_of_celerys_options_runs_as_often_as_they_do(local, retrykit, options, attempts):
    def declare(**more):
        local.app.tasks.pop("tests.project.tasks.refuse", None)
        return local.app.task(shared=False, lazy=False, **more)(tasks.refuse)

    with pytest.raises(PolicyError) as caught:
        declare(base=RetryTask, policy="default", **options)
    policy = ast.literal_eval(str(caught.value).partition("policy=")[2].removesuffix("."))
    assert retrykit.run(declare(base=RetryTask, policy=policy), 1).attempts == attempts
    assert retrykit.run(declare(base=RetryTask, **options), 1).attempts == attempts
