import asyncio
import inspect
import time

import pytest
from django.test import override_settings

from celery_retrykit import (
    Discard,
    PolicyError,
    Retrier,
    RetriesExhausted,
    RetryListener,
    RetryPolicy,
    RetryTask,
    Snooze,
    current_context,
    retry,
)
from tests.support.threads import at_once


def acting(*steps):
    """A function that raises or returns each step in turn."""
    steps = iter(steps)

    def function(*args, **kwargs):
        step = next(steps)
        if isinstance(step, BaseException):
            raise step
        return step

    return function


def test_three_attempts_half_a_second_apart_then_the_error_itself(retrykit):
    last = OSError("last")
    with pytest.raises(OSError, match="last") as caught:
        Retrier(RetryPolicy()).call(acting(OSError(), OSError(), last))
    assert (caught.value, retrykit.waits) == (last, [0.5, 0.5])


def test_it_really_waits():
    started = time.monotonic()
    assert Retrier({"backoff": "50ms"}).call(acting(OSError(), 1)) == 1
    assert time.monotonic() - started >= 0.05


def test_recover_gets_the_arguments_also_after_an_error_that_is_not_retried(retrykit):
    retrier = Retrier(
        {"never_retry_on": KeyError}, recover=lambda error, *args, **kwargs: (type(error), args, kwargs)
    )
    assert retrier.call(acting(KeyError()), 1, function=2) == (KeyError, (1,), {"function": 2})
    with pytest.raises(Discard):
        retrier.call(acting(Discard()))


def test_results_and_errors_share_one_count(retrykit):
    policy = {"retry_on_result": lambda result: result < 0}
    with pytest.raises(RetriesExhausted) as caught:
        Retrier(policy).call(acting(-1, OSError(), -3))
    assert caught.value.result == -3
    assert Retrier(policy | {"fail_on_result": False}).call(acting(-1, OSError(), -3)) == -3


def test_rules_count_apart_and_snoozes_spend_nothing(retrykit):
    rules = [{"on": KeyError, "max_attempts": 2, "backoff": 1}, {"on": OSError, "backoff": [2, 3]}]
    with pytest.raises(KeyError):
        Retrier({"max_attempts": 5, "rules": rules}).call(
            acting(OSError(), KeyError(), Snooze(9), OSError(), KeyError())
        )
    assert retrykit.waits == [2, 1, 9, 3]
    with pytest.raises(Snooze):
        Retrier({"max_hold": 10}).call(acting(Snooze(6), Snooze(6)))


def test_listeners_open_in_order_and_close_in_reverse(local, retrykit):
    class Named(RetryListener):
        def __init__(self, name):
            for event in ("start", "error", "retry", "success", "give_up", "close"):
                setattr(
                    self, f"on_{event}", lambda context, event=event: heard.append(f"{name}.{event}") or 1 / 0
                )

    heard = []
    with override_settings(RETRYKIT={"LISTENERS": [Named("a")]}):
        assert Retrier({"listeners": [Named("b")]}).call(acting(OSError(), 1)) == 1
    assert (
        " ".join(heard)
        == "a.start b.start b.error a.error b.retry a.retry b.success a.success b.close a.close"
    )


def test_the_decorator_keeps_signatures_and_works_on_methods(retrykit):
    class Client:
        @retry
        def bare(self, number: int) -> int:
            return number if current_context().attempt == 2 else 1 / 0

        @retry({"max_attempts": 2})
        @classmethod
        async def later(cls):
            return cls if current_context().is_last_attempt else 1 / 0

    assert Client().bare(4) == 4
    assert str(inspect.signature(Client().bare)) == "(number: int) -> int"
    assert inspect.iscoroutinefunction(Client.later)
    assert asyncio.run(Client.later()) is Client
    with pytest.raises(TypeError, match="acall"):
        Retrier().call(asyncio.sleep, 0)
    with pytest.raises(PolicyError, match="retry_on"):
        retry(OSError)
    with pytest.raises(TypeError, match="generator"):
        retry(lambda: (yield))


def test_each_thread_and_coroutine_has_its_own_context(retrykit):
    async def count(failures):
        await asyncio.sleep(0)
        return current_context().attempt if current_context().attempt > failures else 1 / 0

    async def several():
        return await asyncio.gather(*(Retrier().acall(count, failures) for failures in range(3)))

    assert at_once(3, lambda: asyncio.run(several())) == [[1, 2, 3]] * 3


def test_interrupts_and_cancellation_pass_at_once():
    retrier = Retrier({"backoff": "1h"}, recover=pytest.fail)
    with pytest.raises(KeyboardInterrupt):
        retrier.call(acting(KeyboardInterrupt()))

    async def fail():
        raise OSError

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(retrier.acall(fail), 0.05))


def test_the_innermost_context_is_current(local, retrykit):
    @local.app.task(base=RetryTask, shared=False, name="outer")
    def outer():
        inner = Retrier().call(lambda: current_context().attempt if current_context().attempt > 1 else 1 / 0)
        return inner, current_context().attempt, current_context().task_name

    assert retrykit.run(outer).result == (2, 1, "outer")


@pytest.mark.parametrize(
    "field", [{"retry_queue": "q"}, {"max_crashes": 2}, {"on_give_up": "store"}, {"hold_chord": True}]
)
def test_worker_fields_are_refused_by_name(local, field):
    (name,) = field
    with pytest.raises(PolicyError, match=name):
        Retrier(RetryPolicy(**field))
    with override_settings(RETRYKIT={"POLICIES": {"default": field, "named": field}}):
        with pytest.raises(PolicyError, match=name):
            Retrier("named").call(int)
        assert Retrier({"max_attempts": 2}).call(int) == 0  # what "default" says of workers is not inherited
