"""The tasks that the tests' workers run. Most follow a script, one step for each run; the last repeats."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time

from celery import Task, shared_task, signals
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry
from celery.worker.request import Request

from celery_retrykit import (
    Discard,
    GiveUp,
    RetryLater,
    RetryListener,
    RetryTask,
    Snooze,
    current_context,
    durable,
)
from celery_retrykit.messages.compose import compose
from celery_retrykit.runtime import get_runtime
from tests.support import ledger

QUICK = {"max_attempts": 3, "backoff": "50ms"}


def next_step(key, script, **facts):
    context = current_context()
    runs = ledger.count(key)
    ledger.write(key, attempt=context.attempt, **facts)
    return script[min(runs, len(script) - 1)]


def perform(key, step):
    """A step is one or more words, joined by '+'."""
    for word in step.split("+"):
        word, _, value = word.partition(":")
        match word:
            case "fail":
                raise OSError(value or "boom")
            case "bad":
                return "bad"
            case "large":
                return "x" * 200_000
            case "memory":
                raise MemoryError("too much")
            case "giveup":
                raise GiveUp("enough")
            case "discard":
                raise Discard("pointless")
            case "later":
                raise RetryLater(value or None)
            case "snooze":
                raise Snooze(value)
            case "ignore":
                raise Ignore
            case "reject":
                raise Reject("not now", requeue=True)
            case "sleep":
                time.sleep(float(value))
            case "gate":
                while not ledger.read(f"{value or key}.open"):
                    time.sleep(0.02)
            case "busy":  # as C code is, which lets no other thread or greenlet run
                ctypes.PyDLL(None).sleep(int(value))
            case "exit":
                sys.exit(3)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "killworker":
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
    return "done"


def scripted(name, policy=QUICK, base=RetryTask, **options):
    def body(self, key, script, *extra, **more):
        request = self.request
        facts = {"extra": repr(extra), "more": repr(more), "retries": request.retries, "id": request.id}
        facts |= {
            "route": request.delivery_info,
            "headers": request.headers,
            "kwargsrepr": request.get("kwargsrepr"),
        }
        return perform(key, next_step(key, script, compression=request.get("compression"), **facts))

    return shared_task(name=name, base=base, bind=True, policy=policy, **options)(body)


def note_error(error, key, *args, **kwargs):
    ledger.write(f"{key}.errors", error=repr(error), attempt=current_context().attempt)


def fall_back(error, key, script, *extra):
    ledger.write(f"{key}.recover", error=type(error).__name__, reason=current_context().reason)
    return perform(key, extra[0]) if extra else "fallback"


class Witness(RetryListener):
    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda context: ledger.write(f"{context.task_id}.events", event=name)
        return super().__getattribute__(name)


def refuse(value):
    raise ValueError(value)


def is_bad(result):
    return result == "bad"


play = scripted("play")
by_settings = scripted("by.settings", policy=None)
patient = scripted("patient", {"max_attempts": 50, "backoff": "200ms", "max_crashes": 50})
moved = scripted("moved", QUICK | {"retry_queue": "retries"})
# The limit also applies to the run that takes a crash to the policy, which starts in a new process.
limited = scripted("limited", {"max_attempts": 9, "backoff": "50ms"}, time_limit=2)
soft_limited = scripted("soft_limited", soft_time_limit=0.5)
crashy = scripted("crashy", {"max_attempts": 9, "backoff": "300ms"})
holding = scripted("holding", QUICK | {"hold_chord": True})
dropping = scripted("dropping", QUICK | {"on_give_up": "discard"})
handled = scripted(
    "handled",
    QUICK | {"listeners": [Witness], "retry_on_result": is_bad, "max_hold": "1s", "max_crashes": 2},
    on_error=note_error,
    recover="tests.project.tasks.fall_back",
)


@shared_task(name="plain")
def plain(value, key=None):
    if key:
        ledger.write(key, value=value)
    return value


@shared_task(name="errback")
def errback(request, error, traceback, key):
    ledger.write(f"{key}.errback", error=type(error).__name__)


@shared_task(name="step", base=RetryTask, policy=QUICK)
def step(previous, key, script):
    return [previous, perform(key, next_step(key, script))]


@shared_task(name="mutate", base=RetryTask, policy=QUICK)
def mutate(key, items):
    ledger.write(key, items=items)
    items.pop()
    raise OSError("boom")


@shared_task(name="remember", base=RetryTask, policy=QUICK)
def remember(key, filler=0):
    from decimal import Decimal

    context = current_context()
    context.state["total"] = context.state.get("total", Decimal(0)) + Decimal("0.10")
    context.state["filler"] = "x" * filler
    history = [(attempt.number, attempt.error_type, attempt.message) for attempt in context.history]
    ledger.write(
        key,
        total=repr(context.state["total"]),
        history=history,
        last=repr(context.last_error),
        is_last=context.is_last_attempt,
        first=context.first_attempt_at.isoformat(),
    )
    raise OSError(f"boom {context.attempt}")


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


def _endless_causes():
    error = ValueError("root")
    for number in range(3000):
        error, cause = ValueError(f"layer {number}"), error
        error.__cause__ = cause
    return error


ODD_ERRORS = {
    "nul": lambda: ValueError("a\x00b"),
    "surrogate": lambda: ValueError("a\ud800b"),
    "huge": lambda: ValueError("start" + "x" * 2_000_000 + "end"),
    "emoji": lambda: ValueError("sold out \N{ROCKET}"),
    "needs_two": lambda: NeedsTwo(1, 2),
    "lock": HoldsLock,
    "unprintable": Unprintable,
    "causes": _endless_causes,
    "long_name": lambda: type("E" * 1000, (Exception,), {})("long"),
    "group": lambda: ExceptionGroup("several", [ValueError("a"), KeyError("b")]),
}


@shared_task(name="odd", base=RetryTask, policy={"max_attempts": 2, "backoff": 0})
def odd(kind):
    raise ODD_ERRORS[kind]()


@shared_task(name="cut_off", base=RetryTask, policy={"max_attempts": 1})
def cut_off():
    from django.db import DatabaseError, connection

    kill = {"postgresql": "SELECT pg_terminate_backend(pg_backend_pid())", "mysql": "KILL CONNECTION_ID()"}
    try:
        connection.cursor().execute(kill[connection.vendor])
    except DatabaseError:
        raise OSError("the real error") from None


@shared_task(name="manual", base=RetryTask, bind=True, policy={"max_attempts": 2, "backoff": "50ms"})
def manual(self, key, how, number=0):
    ledger.write(key, number=number, priority=self.request.delivery_info["priority"])
    match how:
        case "plain":
            raise self.retry(exc=OSError("boom"))
        case "raised_limit":
            raise self.retry(exc=OSError("boom"), max_retries=6, countdown=0)
        case "catch_all":
            try:
                self.retry(max_retries=3)
            except Exception as error:
                raise self.retry(exc=error, max_retries=3) from error
        case "new_arguments" if not number:
            raise self.retry(kwargs={"number": 1}, priority=3)
        case "no_throw" if len(ledger.read(key)) == 1:
            self.retry(throw=False)
        case "ignored" if len(ledger.read(key)) == 1:
            self.retry(throw=False)
            raise Ignore
        case "caught":
            try:
                self.retry()
            except MaxRetriesExceededError:
                return "cleaned up"
    return "done"


class Atomic(Task):
    def __call__(self, *args, **kwargs):
        from django.db import transaction

        with transaction.atomic():
            ledger.write(f"{args[0]}.mixin")
            return super().__call__(*args, **kwargs)


class NoisyRequest(Request):
    def on_accepted(self, *args, **kwargs):
        ledger.write(f"{self.id}.accepted")
        super().on_accepted(*args, **kwargs)


class MixinFirst(Atomic, RetryTask):
    Request = NoisyRequest


class MixinLast(RetryTask, Atomic):
    pass


class Hooked(RetryTask):
    def before_start(self, task_id, args, kwargs):
        if args[1] == ["before_start"]:
            raise KeyError("not ready")
        if args[1] == ["bare_retry"]:
            raise Retry

    def on_retry(self, error, task_id, *_):
        ledger.write(f"{task_id}.hooks", hook="on_retry", state=self.AsyncResult(task_id).state)

    def on_failure(self, error, task_id, *_):
        ledger.write(f"{task_id}.hooks", hook="on_failure")
        raise RuntimeError("a broken hook")


mixin_first = scripted("mixin_first", base=MixinFirst)
mixin_last = scripted("mixin_last", base=MixinLast)
hooked = scripted("hooked", base=Hooked)


@signals.task_retry.connect
def _on_retry(sender, request, einfo, **_):
    ledger.write(f"{request.id}.signals", signal="retry", traceback=einfo and einfo.traceback)


@signals.task_failure.connect
def _on_failure(task_id, einfo, **_):
    ledger.write(f"{task_id}.signals", signal="failure", traceback=einfo.traceback)


@durable(policy=QUICK)
def sync(key, script, items=None):
    step = next_step(key, script, items=repr(items))
    if isinstance(items, list):
        items.clear()
    perform(key, step)


@durable(policy=QUICK, first_sync_call=False)
def sync_later(key, script, added, optional="default"):
    perform(key, next_step(key, script, added=added, optional=optional))


class Service:
    @durable(policy=QUICK)
    def method(self, key, script):
        perform(key, next_step(key, script, owner=type(self).__name__))

    @durable(policy=QUICK)
    @classmethod
    def class_inside(cls, key, script):
        perform(key, next_step(key, script, owner=cls.__name__))

    @classmethod
    @durable(policy=QUICK)
    def class_outside(cls, key, script):
        perform(key, next_step(key, script, owner=cls.__name__))

    @staticmethod
    @durable(policy=QUICK)
    def static(key, script):
        perform(key, next_step(key, script, owner="Special"))


class Special(Service):
    pass


@shared_task(name="frozen")
def count_frozen_objects():
    return gc.get_freeze_count()


@shared_task(name="leaves_open", base=RetryTask, policy={"backoff": "1h"})
def leave_a_transaction_open():
    from django.db import connection, transaction

    transaction.set_autocommit(False)
    connection.cursor().execute("SELECT 1")
    raise OSError("boom")


@shared_task(name="clients", bind=True)
def count_clients_of_publishes(self, publishes):
    """How many Redis clients kombu makes for that many of retrykit's publishes, after the first."""
    from unittest import mock

    from kombu.transport.redis import Channel

    envelope, publisher = compose(self, "unread", (), {}, queue="unread"), get_runtime().publisher
    publisher.publish(envelope)
    with mock.patch.object(
        Channel, "_create_client", autospec=True, side_effect=Channel._create_client
    ) as made:
        for _ in range(publishes):
            publisher.publish(envelope)
    return made.call_count


@shared_task(name="retries_with", base=RetryTask, bind=True, policy=QUICK)
def retries_with(self, key, options, foo=0):
    """Calls `self.retry(**options)` in its first attempt."""
    request = self.request
    ledger.write(key, foo=foo, id=request.id, group=(request.properties or {}).get("MessageGroupId"))
    if not request.retries:
        raise self.retry(**options)
    return foo


@shared_task(name="falls_back", base=RetryTask, bind=True)
def falls_back(self, key):
    ledger.write(key)
    if self.request.retries >= self.max_retries:
        return "fallback"
    raise self.retry(exc="not ready", countdown=0)


@shared_task(name="rejects_once", base=RetryTask, bind=True, policy={"max_hold": 5})
def rejects_once(self):
    if not self.request.delivery_info.get("redelivered"):
        raise Reject("not now", requeue=True)
    return "done"


@signals.task_revoked.connect
def _on_revoked(request, **_):
    ledger.write(f"{request.id}.revoked")


@shared_task(name="returns_an_object", base=RetryTask)
def returns_an_object():
    return object()
