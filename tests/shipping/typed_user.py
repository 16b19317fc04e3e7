"""A user's file, for mypy. Under --strict each `ignore` below must be needed, so each marks a wrong call."""

from collections.abc import Coroutine
from datetime import datetime, timedelta
from typing import Any, assert_type

from celery_retrykit import (
    Attempt,
    BreakerStatus,
    Exponential,
    HeldTooLong,
    JobExpired,
    Retrier,
    RetryContext,
    RetryPolicy,
    RetryTask,
    Rule,
    StateError,
    WaitingJob,
    breakers,
    current_context,
    durable,
    retry,
    waiting_jobs,
)
from celery_retrykit.testing import run_task


def by_attempt(context: RetryContext) -> float:
    assert_type(context.policy, RetryPolicy)
    assert_type(context.history, tuple[Attempt, ...])
    return context.attempt


policy = RetryPolicy(
    max_attempts=None,
    max_elapsed=timedelta(hours=1),
    backoff=Exponential("1s", max="1m"),
    retry_on=[OSError, "requests.RequestException"],
    never_retry_on=(StateError, HeldTooLong, JobExpired),
    retry_on_status=[429, "5xx"],
    retry_if=lambda error: "later" in str(error),
    rules=[Rule(TimeoutError, backoff=["1s", 5]), {"status": 410, "action": "discard"}],
    breaker={"key": "partner"},
    budget=True,
)
RetryPolicy(backoff=by_attempt, retry_on=OSError, retry_on_status=range(500, 600))
RetryPolicy(max_atempts=3)  # type: ignore[call-arg]
RetryPolicy(max_attempts="3")  # type: ignore[arg-type]
RetryPolicy(retry_on=[404])  # type: ignore[list-item]
RetryPolicy(3)  # type: ignore[call-arg]
Rule(on=OSError, attempts=3)  # type: ignore[call-arg]


@retry(policy)
def price(currency: str, *, days: int = 1) -> float:
    return current_context().attempt


@retry
async def fetch(url: str) -> bytes:
    return b""


@durable(policy="webhooks", queue="hooks")
def sync_order(order_id: int, note: str = "") -> str:
    return note


class Warehouse:
    @durable
    def reserve(self, sku: str) -> None: ...

    @classmethod
    @durable(policy=policy)
    def count(cls, sku: str) -> None: ...

    @staticmethod
    @durable
    def ping(host: str) -> None: ...


assert_type(price("EUR", days=2), float)
assert_type(Retrier().call(price, "EUR"), float)
_ = assert_type(fetch("x"), Coroutine[Any, Any, bytes])
price(7)  # type: ignore[arg-type]
Retrier().call(price, "EUR", weeks=1)  # type: ignore[call-arg]

sync_order(7, note="x")
assert_type(sync_order.task, RetryTask)
assert_type(run_task(sync_order, 7).waits, list[float])
sync_order("7")  # type: ignore[arg-type]
sync_order()  # type: ignore[call-arg]

Warehouse().reserve("x")
Warehouse.reserve(Warehouse(), "x")
Warehouse.count("x")
Warehouse().count("x")
Warehouse.ping("x")
Warehouse().ping("x")
assert_type(Warehouse().reserve.task, RetryTask)
Warehouse().reserve(1)  # type: ignore[arg-type]
Warehouse.count(1)  # type: ignore[arg-type]

assert_type(next(waiting_jobs()), WaitingJob)
assert_type(next(waiting_jobs()).due_at, datetime)
assert_type(breakers(), list[BreakerStatus])


async def resumes() -> None:
    def page(cursor: str | None) -> tuple[list[bytes], str | None]:
        return [], None

    context = current_context()
    assert_type(context.step("price", lambda: price("EUR"), once=True), float)
    assert_type(await context.astep("fetch", lambda: fetch("x")), bytes)
    assert_type(next(context.each("numbers", range(3))), int)
    assert_type(next(context.each("pages", page)), bytes)
    context.step("price", price)  # type: ignore[arg-type]
