import random

import pytest

from celery_retrykit import Discard, GiveUp, RetryContext, RetryLater, RetryPolicy, Rule, Snooze
from celery_retrykit.policy.decision import Again, Failure, Stop, decide


def decision(error, faults=None, crashed=False, context=(), **fields):
    state = RetryContext(
        RetryPolicy(**{"backoff": 5, "max_attempts": 3, **fields}).loaded(), "task", started=0
    )
    vars(state).update(context)
    on_fault = (lambda what, _: faults.append(what)) if faults is not None else pytest.fail
    return decide(state, Failure(error, crashed=crashed), now=100, rng=random.Random(1), on_fault=on_fault)


def caused(outer, cause, implicit=False):
    setattr(outer, "__context__" if implicit else "__cause__", cause)
    return outer


class Status(Exception):
    def __init__(self, status):
        self.status = status


RETRY, REFUSED, EXHAUSTED = Again(5), Stop("not_retryable"), Stop("exhausted")


@pytest.mark.parametrize(
    ("error", "fields", "expected"),
    [
        (OSError(), {}, RETRY),
        (OSError(), {"context": {"attempt": 3}}, EXHAUSTED),
        (OSError(), {"context": {"attempt": 10**6}, "max_attempts": None}, RETRY),
        (OSError(), {"max_elapsed": 105}, RETRY),
        (OSError(), {"max_elapsed": 104}, EXHAUSTED),
        (OSError(), {"context": {"expires": 104}}, Stop("expired")),
        # the nearest class decides
        (KeyError(), {"retry_on": [OSError]}, REFUSED),
        (OSError(), {"retry_on": []}, REFUSED),
        (TimeoutError(), {"retry_on": [TimeoutError], "never_retry_on": [OSError]}, RETRY),
        (TimeoutError(), {"retry_on": [OSError], "never_retry_on": [TimeoutError]}, REFUSED),
        # causes
        (caused(KeyError(), OSError()), {"retry_on": [OSError]}, REFUSED),
        (caused(KeyError(), OSError()), {"retry_on": [OSError], "match_causes": True}, RETRY),
        (caused(KeyError(), OSError(), True), {"never_retry_on": [OSError], "match_causes": True}, REFUSED),
        (
            caused(KeyError(), OSError()),
            {"retry_on": [KeyError], "never_retry_on": [OSError], "match_causes": True},
            RETRY,
        ),
        (caused(KeyError(), Status(400)), {"retry_on_status": "5xx", "match_causes": True}, REFUSED),
        # predicates and statuses
        (OSError("a"), {"retry_if": lambda error: "b" in str(error)}, REFUSED),
        (KeyError(), {"retry_on": [OSError], "retry_if": lambda error: True}, REFUSED),
        (Status(503), {"retry_on_status": [429, "5XX"]}, RETRY),
        (Status(400), {"retry_on_status": [429, "5xx"]}, REFUSED),
        (OSError(), {"retry_on_status": [429]}, RETRY),
        # what the code asks for
        (GiveUp(), {}, Stop("gave_up")),
        (Discard(), {}, Stop("gave_up", discard=True)),
        (RetryLater(), {"retry_on": []}, RETRY),
        (RetryLater("1m"), {}, Again(60)),
        (RetryLater(), {"context": {"attempt": 3}}, EXHAUSTED),
        (Snooze(9), {"context": {"attempt": 3}}, Again(9, spends_attempt=False)),
        (Snooze(9), {"context": {"held": 52}, "max_hold": 60}, Stop("held_too_long")),
        # crashes
        (OSError(), {"crashed": True, "retry_on": []}, RETRY),
        (OSError(), {"crashed": True, "context": {"crashes": 2}}, Stop("crashed")),
        (OSError(), {"crashed": True, "max_attempts": 1}, Stop("crashed")),
        # rules
        (KeyError(), {"retry_on": [], "rules": [Rule(OSError), Rule(KeyError, backoff=7)]}, Again(7, rule=1)),
        (OSError(), {"rules": [Rule(OSError, action="give_up"), Rule(OSError)]}, Stop("gave_up")),
        (Status(410), {"rules": [{"status": 410, "action": "discard"}]}, Stop("gave_up", discard=True)),
        (
            Status(429),
            {"rules": [{"status": 429, "action": "snooze"}], "max_attempts": 1},
            Again(5, False, 0),
        ),
        (Status(429), {"rules": [Rule(OSError, status=429, action="discard")]}, RETRY),
        (OSError("x"), {"rules": [Rule(when=lambda error: str(error) == "x", backoff=1)]}, Again(1, rule=0)),
        (OSError(), {"rules": [Rule(OSError, max_attempts=2)], "context": {"attempt": 2}}, Again(5, rule=0)),
        (OSError(), {"rules": [Rule(OSError, max_attempts=2)], "context": {"rule_counts": (1,)}}, EXHAUSTED),
        (OSError(), {"rules": [Rule(OSError, max_attempts=9)], "context": {"attempt": 3}}, EXHAUSTED),
        (OSError(), {"rules": [Rule(OSError, backoff=[1, 2])], "context": {"attempt": 2}}, Again(1, rule=0)),
    ],
)
def test_decisions(error, fields, expected):
    assert decision(error, **fields) == expected


def test_causes_that_form_a_cycle():
    error = KeyError()
    assert decision(caused(error, caused(OSError(), error)), match_causes=True) == RETRY


@pytest.mark.parametrize(
    "fields",
    [
        {"retry_if": lambda error: 1 / 0},
        {"rules": [Rule(when=lambda error: 1 / 0, action="discard")]},
        {"backoff": lambda context: 1 / 0},
        {"backoff": lambda context: "whenever"},
        {"backoff": lambda context: float("nan")},
    ],
)
def test_user_code_that_raises_is_reported_and_the_job_is_retried(fields):
    faults = []
    assert 0 < decision(OSError(), faults, **fields).wait <= 5
    assert len(faults) == 1
