"""The tasks of a chaos run. What each attempt does follows from the seed."""

import os
import random
import signal
import time
from functools import partial

from celery import shared_task
from celery.worker.request import Request
from django.db import connection
from django.db.models.signals import post_delete, pre_delete
from django.dispatch import receiver

from celery_retrykit import GiveUp, RetryTask, Snooze, current_context
from celery_retrykit.execution.run import active_run
from celery_retrykit.messages import publisher
from celery_retrykit.messages.routes import Route
from celery_retrykit.worker.redis import fetch as redis_fetch
from celery_retrykit.worker.requests.request import RetryRequest
from tests.chaos import resuming, workflows
from tests.chaos.producer import countdown
from tests.chaos.verdict import MAX_ATTEMPTS
from tests.project.app import SITE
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


def note_of(number, queue, **facts):
    """By the machine's monotonic clock, which is right in a worker whose time of day is wrong."""
    ledger.write(SITE["queue"], job=number, queue=queue, at=time.monotonic(), **facts)


@receiver([pre_delete, post_delete])
def audit(sender, **_):
    """As audit and search packages connect theirs, for every model."""
    time.sleep(0.02)


def play(number, seed):
    context = current_context()
    rng = random.Random(f"{seed} {number} {context.attempt} {context.state}")
    (step,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    note = partial(note_of, number, active_run.get().job.envelope.route.queue)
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


@shared_task(
    name=workflows.TASK, base=RetryTask, ignore_result=False, policy={"max_attempts": 2, "backoff": 0.3}
)
def step_of_a_workflow(*given, number, seed, name):
    generation = active_run.get().job.header.generation
    rng = random.Random(f"{seed} {number} {name} {generation} {current_context().attempt}")
    ledger.write(f"{SITE['queue']}.steps", number=number, name=name, at=time.monotonic())
    match rng.choices(["succeed", "fail", "give up", "exit"], [70, 20, 9, 1]):
        case ["fail"]:
            raise OSError("boom")
        case ["give up"]:
            raise GiveUp
        case ["exit"]:
            os._exit(3)
    if name == "last":
        ledger.write(f"{SITE['queue']}.ends", number=number, result=[name, *given])
    return [name, *given]


@shared_task(name=resuming.TASK, base=RetryTask)
def checkout(number, seed, customer):
    context, note = current_context(), partial(ledger.write, f"{SITE['queue']}.checkouts", number=number)
    rng = random.Random(f"{seed} {number} {active_run.get().job.header.generation} {context.attempt}")

    def work(step):
        time.sleep(rng.uniform(0, 0.01))
        match rng.choices(["succeed", "fail", "exit"], [90, 9, 1]):
            case ["fail"]:
                note(event="raised", step=step)
                raise OSError("boom")
            case ["exit"]:
                os._exit(3)

    def run(step):
        note(event="began", step=step)
        if step == "invoice":
            with connection.cursor() as cursor:
                cursor.execute(f"INSERT INTO {resuming.INVOICES} VALUES (%s)", [number])
        work(step)

    for step, options in {"charge": {"once": True}, "invoice": {"atomic": True}, "mail": {}}.items():
        context.step(step, partial(run, step), **options)
        note(event="returned", step=step)
    for item in context.each("items", range(resuming.ITEMS)):
        work(item)
        note(event="item", step=item)
    note(event="ended")


@shared_task(name="chaos.healthy", base=RetryTask)
def healthy(key):
    ledger.write(key)


def plain(self, number, seed):
    """Under PROTECT, and acknowledged early."""
    rng = random.Random(f"{seed} {number} {self.request.retries}")
    (step,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    note = partial(note_of, number, SITE["queue"])
    note(event="started", attempt=self.request.retries + 1, snoozes=0, once=True)
    time.sleep(rng.uniform(0, 0.02))
    if step in ("fail", "snooze"):
        raise self.retry(countdown=countdown(SITE, rng.uniform(0, 0.4)))
    if step == "give up":
        raise KeyError(number)
    if step in ("kill", "exit"):
        os._exit(3)
    note(event="succeeded")


def gated(self, number, queue, gate):
    """A plain task that runs until a fault lets it end."""
    note_of(number, queue, event="started", attempt=1, snoozes=0, once=not self.acks_late)
    ledger.write(f"{gate}.begun")
    while not ledger.count(gate):
        time.sleep(0.05)
    note_of(number, queue, event="succeeded")


shared_task(name="chaos.gated", bind=True)(gated)
shared_task(name="chaos.gated_late", bind=True, acks_late=True)(gated)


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


def without_a_mark(make):
    def make_without(self, *args, **kwargs):
        make(self, *args, **kwargs)
        self.arrival.token = ""

    return make_without


def _through_the_exchange(app, route):
    is_bound = route.queue in ("orders", "payments")
    return Route(exchange="shop", routing_key="order.paid", kind="exchange") if is_bound else route


for name, guard in GUARDS.items():
    policy = {"max_attempts": MAX_ATTEMPTS, "backoff": {"type": "random", "min": 0, "max": 0.4}, **guard}
    shared_task(name=f"chaos.{name}", base=RetryTask, policy=policy)(play)

match SITE.get("without"):
    case "late-ack":
        RetryRequest.on_accepted = lambda self, *args: (Request.on_accepted(self, *args), self.acknowledge())
    case "atomic-fetch":
        redis_fetch._can_fetch_atomically = lambda channel: False
    case "crash-count":
        RetryRequest.on_failure = Request.on_failure
    case "own-queue":
        publisher.narrowed, publisher._is_simple = _through_the_exchange, lambda envelope: False
    case "start-marks":
        from celery_retrykit.worker.requests.once import OnceRequest

        OnceRequest.__init__ = without_a_mark(OnceRequest.__init__)
