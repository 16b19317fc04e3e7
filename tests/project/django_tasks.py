"""Functions for Django's tasks API."""

import asyncio
import os
import signal

from django.dispatch import receiver
from django.tasks import signals, task

from tests.support import ledger
from tests.support.needs import until


@task
def add(a, b):
    return {"sum": (a + b,)}


@task
async def wait_and_add(a, b):
    await asyncio.sleep(0)
    return a + b


@task(takes_context=True)
def flaky(context, key, failures, password=""):
    ledger.write(key, attempt=context.attempt, id=context.task_result.id, status=context.task_result.status)
    if ledger.count(key) <= failures:
        raise OSError(f"boom {password}")
    return context.attempt


@task
def fails(key):
    ledger.write(key)
    if ledger.count(key) == 1:
        raise KeyError("\x00")


@task
def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


@task
def gated(key):
    ledger.write(key)
    until(lambda: ledger.read(f"{key}.open"), 60)
    return "done"


@task
def note(key, value):
    ledger.write(key, value=value)


@task(backend="immediate")
def of_another_backend():
    return "ran"


def undeclared(key):
    ledger.write(key)


@receiver([signals.task_enqueued, signals.task_started, signals.task_finished])
def hear(signal, sender, task_result, **_):
    name = next(name for name, each in vars(signals).items() if each is signal)
    ledger.write(task_result.id, signal=name, sender=sender.__name__, status=task_result.status)
