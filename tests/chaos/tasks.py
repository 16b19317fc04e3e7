"""The tasks of a chaos run. What each attempt does follows from the seed."""

import os
import random
import signal
import time
from functools import partial

from celery import shared_task
from celery.worker.request import Request

from celery_retrykit import GiveUp, RetryTask, Snooze, current_context
from celery_retrykit.execution.run import active_run
from celery_retrykit.messages import publisher
from celery_retrykit.messages.routes import Route
from celery_retrykit.worker import redis_fetch, start_marks
from celery_retrykit.worker.request import RetryRequest
from tests.chaos.producer import countdown
from tests.chaos.verdict import MAX_ATTEMPTS
from tests.project import SITE
from tests.support import ledger

GUARDS = {
    "unguarded": {},
    "breaker": {"breaker": {"open_for": "300ms"}},
    "budget": {"budget": {"ratio": 0.5, "min_per_second": 5}},
    "concurrency": {"concurrency": {"limit": 2, "key": lambda number, seed: number % 10}},
    "idempotency": {"idempotency": True},
    "rate": {"rate": {"limit": "100/s", "burst": 10}},
}
WEIGHTS = {"succeed": 620, "fail": 340, "snooze": 20, "give up": 10, "kill": 5, "exit": 5}


def play(number, seed):
    context = current_context()
    rng = random.Random(f"{seed} {number} {context.attempt} {context.state}")
    (step,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    note = partial(ledger.write, SITE["queue"], job=number, queue=active_run.get().job.envelope.route.queue)
    snoozes = context.state.get("snoozes", 0)
    note(event="started", attempt=context.attempt, snoozes=snoozes, crashes=step in ("kill", "exit"))
    time.sleep(rng.uniform(0, 0.02))
    match step:
        case "fail":
            raise OSError("boom")
        case "snooze":
            context.state["snoozes"] = context.state.get("snoozes", 0) + 1
            raise Snooze(0.3)
        case "give up":
            raise GiveUp
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            os._exit(3)
    note(event="succeeded")


@shared_task(name="chaos.healthy", base=RetryTask)
def healthy(key):
    ledger.write(key)


def plain(self, number, seed):
    """Under PROTECT, and acknowledged early."""
    rng = random.Random(f"{seed} {number} {self.request.retries}")
    (step,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    note = partial(ledger.write, SITE["queue"], job=number, queue=SITE["queue"])
    note(event="started", attempt=self.request.retries + 1, snoozes=0, once=True)
    time.sleep(rng.uniform(0, 0.02))
    if step in ("fail", "snooze"):
        raise self.retry(countdown=countdown(SITE, rng.uniform(0, 0.4)))
    if step == "give up":
        raise KeyError(number)
    if step in ("kill", "exit"):
        os._exit(3)
    note(event="succeeded")


def one_of_a_kind(key, number):
    (step,) = random.Random(f"{number} {current_context().attempt}").choices(
        ["succeed", "fail", "kill"], [60, 38, 2]
    )
    if step == "fail":
        raise OSError("boom")
    if step == "kill":
        os._exit(3)


_, order = (
    shared_task(name=name, bind=True, max_retries=MAX_ATTEMPTS - 1)(plain)
    for name in ("chaos.plain", "chaos.order")
)
unique = [
    shared_task(
        name=f"chaos.unique.{conflict}",
        base=RetryTask,
        policy={
            "max_attempts": 2,
            "backoff": 0.3,
            "unique": {"key": "key", "for": "1d", "on_conflict": conflict},
        },
    )(one_of_a_kind)
    for conflict in ("drop", "replace")
]


def _through_the_exchange(app, route):
    is_bound = route.queue in ("orders", "payments")
    return Route(exchange="shop", routing_key="order.paid", kind="exchange") if is_bound else route


for name, guard in GUARDS.items():
    policy = {"max_attempts": MAX_ATTEMPTS, "backoff": {"type": "random", "min": 0, "max": 0.4}, **guard}
    shared_task(name=f"chaos.{name}", base=RetryTask, policy=policy)(play)

match SITE["without"]:
    case "late-ack":
        RetryRequest.on_accepted = lambda self, *args: (Request.on_accepted(self, *args), self.acknowledge())
    case "atomic-fetch":
        redis_fetch._can_fetch_atomically = lambda channel: False
    case "crash-count":
        RetryRequest.on_failure = Request.on_failure
    case "own-queue":
        publisher.narrowed, publisher._is_simple = _through_the_exchange, lambda envelope: False
    case "start-marks":
        start_marks.begin = lambda job, arrival: job
