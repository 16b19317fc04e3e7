import math
import pickle

import pytest
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.test import override_settings

from celery_retrykit import (
    Exponential,
    Fixed,
    Linear,
    PolicyError,
    Random,
    RetryPolicy,
    Rule,
    Steps,
    get_policy,
)
from celery_retrykit.policy.errors import suggest
from celery_retrykit.policy.registry import Registry


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"max_atempts": 3}, ["max_atempts", "3", "Did you mean 'max_attempts'?"]),
        ({"max_retries": 5}, ["max_retries", "max_attempts", "one more: 6"]),
        ({"autoretry_for": [OSError]}, ["'retry_on'"]),
        ({"max_attempts": 0}, ["max_attempts", "greater than or equal to 1"]),
        ({"max_attempts": True}, ["max_attempts", "not a number"]),
        ({"backoff": -1}, ["backoff", "-1", "negative"]),
        ({"backoff": math.inf}, ["backoff", "inf", "too long"]),
        ({"backoff": "inf"}, ["backoff", "not a duration"]),
        ({"backoff": math.nan}, ["backoff", "not a duration"]),
        ({"backoff": "1.2.3s"}, ["backoff", "not a duration"]),
        ({"backoff": "1,5s"}, ["backoff", "not a duration"]),
        ({"backoff": ""}, ["backoff", "not a duration"]),
        ({"backoff": ["1s", "soon"]}, ["backoff.delays.1", "'soon'"]),
        ({"backoff": []}, ["backoff.delays", "at least 1"]),
        ({"backoff": {"initial": "2h"}}, ["backoff.initial", "2 h is above max (1 h)"]),
        ({"backoff": {"type": "exponental"}}, ["backoff.type", "Did you mean 'exponential'?"]),
        ({"backoff": {"type": "fixed", "dealy": 1}}, ["backoff.dealy", "Did you mean 'delay'?"]),
        ({"backoff": {"type": "fixed"}}, ["backoff.delay", "required"]),
        ({"backoff": {"jitter": 20}}, ["backoff.jitter", "from 0 to 1"]),
        ({"backoff": {"multiplier": 0.5}}, ["backoff.multiplier"]),
        ({"backoff": Exponential}, ["Call it"]),
        ({"retry_on": ["os.path"]}, ["retry_on", "'os.path' is not an exception class"]),
        ({"retry_on": ["requests.Nope"]}, ["retry_on", "cannot import 'requests.Nope'"]),
        ({"retry_on": [KeyboardInterrupt]}, ["retry_on.0", "not an exception class"]),
        ({"retry_on": "OSError", "never_retry_on": [OSError]}, ["never_retry_on", "is in retry_on too"]),
        ({"retry_if": "os.sep"}, ["retry_if", "not a function"]),
        ({"retry_on_status": ["50x"]}, ["retry_on_status.0", "'5xx'"]),
        ({"on_give_up": "stor"}, ["on_give_up", "Did you mean 'store'?"]),
        ({"rules": [{"action": "retry"}]}, ["rules.0", "something to match"]),
        ({"rules": [{"on": OSError, "acton": "x"}]}, ["rules.0.acton", "Did you mean 'action'?"]),
        ({"rules": [{"status": 400, "action": "discard", "backoff": 1}]}, ["rules.0.backoff", "no effect"]),
        ({"listeners": ["os.path"]}, ["listeners", "not a listener"]),
        ({"hold_chord": True, "on_give_up": "discard"}, ["hold_chord"]),
        ({"extends": "defualt"}, ["extends", "Did you mean 'default'?"]),
        ({"extends": "bad"}, ["extends", "cycle: bad -> bad"]),
        (5, ["5 is not a policy"]),
        ({"backoff": "exponential"}, ["{'type': 'exponential'}"]),
        ({"jitter": 0}, ["belongs to the backoff"]),
        ({"retry_on": [503]}, ["retry_on_status"]),
        ({"retry_if": lambda: True}, ["retry_if", "takes no argument"]),
        ({"concurrency": 3}, ["concurrency", "Write a dict"]),
    ],
)
def test_a_bad_policy_names_the_key_and_the_fix(fields, says):
    with pytest.raises(PolicyError) as caught:
        Registry({"bad": fields}, {}).named("bad")
    for words in ["Policy 'bad'", *says]:
        assert words in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "make",
    [
        Fixed,
        lambda: Fixed(-1),
        lambda: Fixed(1, 2),
        lambda: Linear(9, 1, 5),
        lambda: Random(2, 1),
        lambda: Steps("x"),
        Rule,
        lambda: RetryPolicy(3),
    ],
)
def test_constructors_raise_policy_errors(make):
    with pytest.raises(PolicyError):
        make()


def test_paths_are_not_imported_while_settings_load():
    policy = RetryPolicy(retry_on=["not.imported.Yet"], rules=[Rule(when="not.yet")])
    with pytest.raises(PolicyError, match="cannot import"):
        policy.loaded()


def test_extends():
    registry = Registry(
        {
            "default": {"max_attempts": 10, "backoff": {"initial": 2, "max": 60}, "retry_on": [KeyError]},
            "implied": {"backoff": {"max": "2m"}, "retry_on": ["OSError"]},
            "other_type": {"extends": "implied", "backoff": {"type": "fixed", "delay": 5}},
            "alone": {"extends": None},
            "object": RetryPolicy(backoff=Linear(1, 2)),
            "on_object": {"extends": "object", "backoff": {"step": 3}},
        },
        {},
    )
    assert registry.named("implied") == RetryPolicy(
        max_attempts=10, backoff=Exponential(2, max=120), retry_on=[OSError]
    )
    assert registry.named("other_type") == RetryPolicy(max_attempts=10, backoff=5, retry_on=[OSError])
    assert registry.named("alone").max_attempts == registry.named("object").max_attempts == 16
    assert registry.named("on_object").backoff == Linear(1, 3)


def test_the_default_may_extend_another():
    registry = Registry({"default": {"extends": "base"}, "base": {"max_attempts": 4}}, {})
    assert registry.named("default").max_attempts == registry.named("base").max_attempts == 4


@pytest.mark.parametrize(
    ("task", "own", "attempts"),
    [
        ("billing.exact", {"max_attempts": 9}, 1),
        ("billing.x", {"max_attempts": 9}, 9),
        ("billing.eu.x", None, 3),
        ("billing.x", None, 2),
        ("other", None, 16),
    ],
)
def test_which_policy_a_task_has(task, own, attempts):
    tasks = {
        "billing.exact": "one",
        "billing.eu.*": {"max_attempts": 3},
        "billing.*": RetryPolicy(max_attempts=2),
    }
    assert Registry({"one": {"max_attempts": 1}}, tasks).for_task(task, own).max_attempts == attempts


def test_get_policy_follows_django_settings_and_the_apps(local):
    with override_settings(RETRYKIT={"POLICIES": {"default": {"max_attempts": "4"}}}):
        assert get_policy("default").max_attempts == 4
    assert get_policy("default").max_attempts == 16
    local.app.conf.retrykit = {"POLICIES": {"own": {"max_attempts": 5}}}
    assert get_policy("own").max_attempts == 5
    with pytest.raises(PolicyError, match="Did you mean 'own'"):
        get_policy("owm")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"policies": {}}, "Did you mean 'POLICIES'"),
        ({"POLICIES": {"unused": {"max_retries": 1}}}, "Policy 'unused': max_retries"),
        ({"TASKS": {"a.*": "nope"}}, r"TASKS\['a.\*'\]: no policy is named 'nope'"),
        ({"PARKING": "redis"}, "needs a Redis broker"),
        ({"DATABASE": "defualt"}, "Did you mean 'default'"),
        ({"REDIS_URL": "localhost"}, "redis://"),
        ({"LISTENERS": ["nope.Nope"]}, "LISTENERS: cannot import"),
    ],
)
def test_manage_py_check(local, settings, says):
    call_command("check")
    with override_settings(RETRYKIT=settings), pytest.raises(SystemCheckError, match=says):
        call_command("check")


def test_the_migrations_are_complete(local, capsys):
    call_command("makemigrations", "django_retrykit", check=True, dry_run=True)
    assert "No changes" in capsys.readouterr().out


def test_a_long_list_of_choices_is_cut_short():
    names = [f"shop.tasks.task_{number:03}" for number in range(100)]
    assert suggest("x", names) == f"Choose from: {', '.join(names[:3])} and 97 more."
