"""Tasks for the tests of the outbox, of unique jobs and of next steps."""

import os
import signal
import sys

from celery import Celery, shared_task
from celery.exceptions import Ignore
from django.db import transaction

from celery_retrykit import Discard, RetryTask, durable
from tests.support import ledger
from tests.support.needs import until


@shared_task(name="sent.note", bind=True)
def note(self, key, value=None):
    request = self.request
    ledger.write(key, value=value, eta=request.eta, expires=request.expires, tenant=request.get("tenant"))
    return value


@shared_task(name="sent.never", outbox=False)
def never(key):
    ledger.write(key)


@shared_task(name="sent.ours", base=RetryTask)
def ours(key):
    ledger.write(key)


@shared_task(name="sent.total")
def total(values, key):
    ledger.write(key, value=values)
    return values


@shared_task(name="sent.retries_in_a_transaction", bind=True)
def retries_in_a_transaction(self, key):
    ledger.write(key)
    with transaction.atomic():
        if not self.request.retries:
            raise self.retry(countdown=0)
        raise self.replace(note.si(key, "replaced") | note.si(key, "last"))


def send_from_a_hook(self, retval, task_id, args, kwargs):
    key, other_broker = args
    with transaction.atomic():
        note.delay(key, "rolled back")
        transaction.set_rollback(True)
    ledger.write(key, value=len({single.apply_async((key,), countdown=3600).id for _ in range(2)}))
    Celery(broker=other_broker, set_as_current=False).send_task("theirs")
    note.delay(key, "last")


@shared_task(name="sent.hooked", base=RetryTask, on_success=send_from_a_hook)
def hooked(key, other_broker):
    pass


@durable(first_sync_call=False)
def handed_off(key):
    ledger.write(key)


def act(key, step="ok", value=None):
    ledger.write(key, value=value)
    if step.startswith("gate"):
        until(lambda: ledger.read(f"{key}.open"), 120)
    match step.removeprefix("gate+"):
        case "fail":
            raise OSError("boom")
        case "discard":
            raise Discard
        case "ignore":
            raise Ignore
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    return value


def define(name, **policy):
    return shared_task(name=f"sent.{name}", base=RetryTask, policy={"max_attempts": 1, **policy})(act)


step = define("step")
plain_step = shared_task(name="sent.plain_step", acks_late=True)(act)
single = define("single", unique={"key": "key"}, max_attempts=2, backoff=0, max_crashes=1)
by_arguments = define("by_arguments", unique=True)
brief = define("brief", unique={"key": "key", "for": "200ms"})
debounced = define("debounced", unique={"key": "key", "on_conflict": "replace"})


def die_after_the_commit():
    """As a web process: `python -c`, with a task's name and a key."""
    from tests.project.app import app

    with transaction.atomic():
        transaction.on_commit(lambda: os.kill(os.getpid(), signal.SIGKILL))
        app.tasks[sys.argv[1]].delay_on_commit(sys.argv[2])
