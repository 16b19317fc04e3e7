"""Tasks with guards, which need Redis."""

from celery import shared_task

from celery_retrykit import Retrier, RetryListener, RetryTask, current_context, durable
from tests.project.tasks import QUICK, next_step, perform
from tests.support import ledger


class Watcher(RetryListener):
    def on_breaker_change(self, change):
        ledger.write(f"{change.key}.changes", new=change.new)


def guarded(name, **fields):
    def body(group, key, script):
        step = next_step(key, script)
        ledger.write(f"{group}.calls", job=key, change=1)
        try:
            if ledger.read(f"{group}.down") and not ledger.read(f"{group}.up"):
                raise OSError("down")
            return f"{perform(key, step)} by {key}"
        finally:
            ledger.write(f"{group}.calls", job=key, change=-1)

    return shared_task(name=name, base=RetryTask, policy=QUICK | fields)(body)


BREAKER = {"key": "group", "window": 4, "min_calls": 4, "open_for": "700ms", "probes": 1}
broken = guarded("broken", max_attempts=9, breaker=BREAKER, listeners=[Watcher])
impatient = guarded("impatient", max_hold="1s", breaker=BREAKER | {"name": "broken"})
budgeted = guarded("budgeted", budget={"key": "group", "ratio": 1, "min_per_second": 0})
two_at_once = guarded("two_at_once", concurrency={"key": "group", "limit": 2})
once = guarded("once", idempotency={"key": lambda group, *_: group})
once_by_id = guarded("once_by_id", idempotency=True)
one_by_one = guarded(
    "one_by_one", concurrency={"key": "group", "limit": 1}, idempotency={"key": lambda group, key, _: key}
)
all_five = guarded(
    "all_five", breaker=True, budget=True, concurrency={"limit": 5}, idempotency=True, rate="100/s"
)
bad_key = guarded("bad_key", breaker={"key": lambda *_: 1 / 0})


@shared_task(
    name="nested",
    base=RetryTask,
    policy={"max_attempts": 1, "budget": {"ratio": 2, "min_per_second": 0, "key": "key"}},
)
def nested(key):
    Retrier({"max_attempts": 9, "backoff": 0}).call(
        lambda: ledger.write(key, attempt=current_context().attempt) or 1 / 0
    )


@durable(policy=QUICK | {"breaker": {"key": "key"}, "idempotency": {"key": "key"}})
def durable_once(key):
    ledger.write(key)
