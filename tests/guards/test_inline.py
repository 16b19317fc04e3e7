"""Guards with no worker, and their checks at start."""

import pytest
from django.test import override_settings

from celery_retrykit import BreakerOpen, PolicyError, Retrier, RetryPolicy, force_breaker, retry
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.testing import reset_guards
from tests.project import tasks
from tests.support import ledger
from tests.support.needs import free_port, until


@pytest.fixture(params=["memory://", "redis"], ids=["per process", "redis"])
def site(request, make_site):
    with make_site(request.param, None) as site:
        yield site


def test_an_open_breaker_raises_at_once(site, retrykit):
    @retry({"backoff": "10ms", "breaker": {"key": "partner", "window": 2, "open_for": "10m"}})
    def call(partner, up=False):
        calls.append(partner)
        return up or 1 / 0

    calls = []
    with pytest.raises(BreakerOpen) as caught:
        call("a")
    assert (isinstance(caught.value.__cause__, ZeroDivisionError), retrykit.waits) == (True, [0.01])
    with pytest.raises(BreakerOpen):
        call(partner="a", up=True)
    assert call("b", True)
    assert calls == ["a", "a", "b"]


def test_an_open_breaker_closes_again(site):
    breaker = {"name": "bank", "window": 2, "open_for": "300ms", "probes": 1}
    retrier = Retrier({"max_attempts": 1, "breaker": breaker}, recover=lambda error: type(error))
    until(lambda: retrier.call(lambda: 1 / 0) is BreakerOpen)
    until(lambda: retrier.call(int) == 0)
    assert [retrier.call(int) for _ in range(3)] == [0, 0, 0]


def test_forcing_from_code_and_recovering(site):
    retrier = Retrier({"breaker": {"name": "bank"}}, recover=lambda error: type(error))
    force_breaker("bank", "open")
    assert retrier.call(int) is BreakerOpen
    force_breaker("bank", "closed")
    assert retrier.call(int) == 0


def test_nested_retriers_stay_within_one_budget(site, retrykit):
    inner = Retrier({"max_attempts": 4})
    outer = Retrier(
        {"max_attempts": 4, "budget": {"ratio": 0.2, "min_per_second": 0}}, recover=lambda *_: None
    )
    calls = []
    for _ in range(50):
        outer.call(inner.call, inner.call, lambda: calls.append(1) or 1 / 0)
    assert len(calls) == 60  # not 50 * 64


def test_with_redis_down_inline_calls_go_on(make_site, retrykit):
    with make_site(f"redis://127.0.0.1:{free_port()}", None):
        assert (
            Retrier({"breaker": True, "budget": True}, recover=lambda error: type(error)).call(lambda: 1 / 0)
            is ZeroDivisionError
        )
    assert len(retrykit.waits) == 2


def test_what_cannot_work_inline_is_refused():
    with pytest.raises(PolicyError, match="concurrency"):
        Retrier({"concurrency": {"limit": 1}})
    with pytest.raises(PolicyError, match="idempotency"):
        Retrier(RetryPolicy(idempotency={}))
    with pytest.raises(PolicyError, match="Did you mean 'result'"):
        Retrier({"breaker": {"key": "reslt"}}).call(tasks.is_bad, 1)


@pytest.mark.parametrize(
    ("broker", "guard", "says"),
    [
        ("memory://", {"budget": {}}, "budget: guards are shared through Redis"),
        (
            "redis",
            {"breaker": {"key": "itms"}},
            "breaker.key: 'itms' is not one of the arguments. Did you mean 'items'?",
        ),
        ("redis", {"concurrency": {}}, "concurrency.limit: this key is required"),
        ("redis", {"breaker": {"failure_rate": 50}}, "breaker.failure_rate"),
        ("redis", {"breaker": {"min_calls": 50}}, "breaker.min_calls"),
    ],
)
def test_a_guard_that_cannot_work_is_refused_at_start(make_site, broker, guard, says):
    with make_site(broker, retrykit={"TASKS": {"mutate": guard}}) as site:
        assert says in str(problems(site.app)[0])


def test_the_defaults():
    policy = RetryPolicy(breaker={}, budget=True, idempotency={})
    assert policy.breaker.model_dump() == {
        "name": None,
        "key": None,
        "failure_rate": 0.5,
        "window": 20,
        "min_calls": 10,
        "open_for": 30,
        "probes": 3,
    }
    assert (policy.budget.ratio, policy.budget.min_per_second, policy.idempotency.ttl) == (0.2, 1, 86400)


def test_eager_tasks_keep_idempotency_for_its_ttl_and_a_missing_key_matches_nothing(local, key):
    def kept_for(ttl):
        return override_settings(
            RETRYKIT={"TASKS": {"step": {"idempotency": {"key": "previous", "ttl": ttl}}}}
        )

    with kept_for("1h"):
        assert [tasks.step.apply((value, key, ["ok"])).get() for value in (1, 1, None, None)][1] == [
            1,
            "done",
        ]
        assert len(ledger.read(key)) == 3
    with kept_for("500ms"):
        reset_guards()
        tasks.step.apply((1, key, ["ok"]))
        assert len(ledger.read(key)) == 4
        until(lambda: tasks.step.apply((1, key, ["ok"])) and len(ledger.read(key)) == 5)
