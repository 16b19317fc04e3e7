import random
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_retrykit import Exponential, Fixed, Linear, Random, RetryContext, RetryPolicy, Steps
from celery_retrykit.policy.describe import describe
from celery_retrykit.policy.durations import LONGEST


def draws(backoff, n, previous=0.0, count=500):
    context, rng = RetryContext(RetryPolicy(), "task", 0), random.Random(7)
    context.previous_wait = previous
    return [backoff.wait(n, context, rng) for _ in range(count)]


@pytest.mark.parametrize(
    ("backoff", "waits"),
    [
        ("30s", [30, 30, 30, 30]),
        ({"type": "fixed", "delay": 0.2}, [0.2] * 4),
        (Fixed(3600), [3600] * 4),
        (Linear("10s", "5s"), [10, 15, 20, 25]),
        ({"type": " Linear ", "initial": 10, "step": 5, "max": 18}, [10, 15, 18, 18]),
        (Exponential(), [1, 2, 4, 8]),
        (Exponential(3600), [3600] * 4),
        ({"type": "exponential", "initial": "2s", "multiplier": 3, "max": "30s"}, [2, 6, 18, 30]),
        (Random("1s", "3s"), [2] * 4),
        (["10s", "30s", "1m"], [10, 30, 60, 60]),
        (Steps([1]), [1] * 4),
        (lambda context: f"{context.attempt}m", [60, 120, 180, 240]),
        ({"type": "function", "path": "tests.policy.test_backoff.squares"}, [1, 4, 9, 16]),
    ],
)
def test_schedules(backoff, waits):
    assert RetryPolicy(max_attempts=5, backoff=backoff).schedule() == waits


def squares(context):
    return timedelta(seconds=context.attempt**2)


def test_the_default_policy():
    assert RetryPolicy().schedule() == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 3600, 3600, 3600]
    assert describe(RetryPolicy()) == "16 attempts over about 4.1 h, then a row"


def test_a_schedule_ends_with_the_policy():
    assert RetryPolicy(max_attempts=None, max_elapsed="1m", backoff=25).schedule() == [25, 25]
    assert RetryPolicy(max_attempts=None, backoff=1).schedule(3) == [1, 1, 1]
    assert describe(RetryPolicy(max_attempts=None)) == "unlimited attempts, then a row"


@pytest.mark.parametrize(
    "written",
    [90, 90.0, "90", " 90 ", " 90s ", "1.5 Minutes", "1M30S", "1m\xa030s", "90000ms", timedelta(seconds=90)],
)
def test_durations_as_people_type_them(written):
    assert Fixed(written) == Fixed(90)


@pytest.mark.parametrize(
    ("jitter", "n", "low", "high"),
    [
        (0, 4, 8, 8),
        (0.25, 4, 6, 10),
        ("25%", 4, 6, 10),
        ("full", 4, 0, 8),
        (" Equal", 4, 4, 8),
        ("decorrelated", 4, 1, 15),
        (0.2, 1024, 80, 100),
    ],
)
def test_jitter_fills_its_range(jitter, n, low, high):
    waits = draws(Exponential(max=100, jitter=jitter), n, previous=5)
    margin = (high - low) / 20
    assert low <= min(waits) <= low + margin
    assert high - margin <= max(waits) <= high
    assert len(set(waits)) == (len(waits) if jitter else 1)  # also at the cap


def test_random_fills_its_range():
    waits = draws(Random(1, 3), 1)
    assert 1 <= min(waits) < 1.1
    assert 2.9 < max(waits) <= 3


seconds = st.floats(0, LONGEST)
jitters = st.floats(0, 1) | st.sampled_from(["full", "equal", "decorrelated"])


@given(
    st.lists(seconds, min_size=2, max_size=2).map(sorted),
    st.floats(1, 1e308),
    jitters,
    seconds,
    st.integers(1, 10**400),
    st.booleans(),
)
def test_a_wait_is_never_negative_nor_past_its_cap(bounds, multiplier, jitter, other, n, capped):
    low, cap = bounds
    limit = cap if capped else None
    for backoff in (
        Exponential(low, multiplier, limit, jitter),
        Linear(low, other, limit),
        Random(low, cap),
        Steps(bounds),
    ):
        assert all(0 <= wait <= (cap if capped else LONGEST) for wait in draws(backoff, n, other, count=3))


@pytest.mark.parametrize(("written", "days"), [("1mo15d", 45), ("1yr10d", 375), ("1y2mo", 425), ("2w1d", 15)])
def test_long_units_with_no_space_after_them(written, days):
    assert Fixed(written).delay == days * 86400


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"retry_on_status": [429, "5xx"]},
            "on any error, except one with an HTTP status other than 429/5xx, then",
        ),
        ({"retry_on": []}, "on no error unless the task asks"),
        (
            {"retry_on": OSError, "match_causes": True, "retry_if": callable},
            "OSError (or caused by one), if callable",
        ),
        (
            {"retry_on_result": lambda result: 1, "fail_on_result": False},
            "a function rejects (the last one is returned)",
        ),
        ({"backoff": Random("1m", "59m")}, "16 attempts with random waits of 60 s to 59 min"),
        ({"backoff": Exponential(jitter="full")}, "over at most 4.1 h"),
        (
            {"rules": [{"status": 503, "backoff": "30m"}, {"on": KeyError, "action": "discard"}]},
            "but an error with HTTP 503 is retried with waits of 30 min; else KeyError is discarded",
        ),
        (
            {"retry_queue": "slow", "retry_after": False},
            "Retry-After is ignored; retries go to the queue slow",
        ),
    ],
)
def test_a_description_says_what_is_retried(fields, words):
    assert words in describe(RetryPolicy(**fields))
