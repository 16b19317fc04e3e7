"""Tasks whose bodies raise what `except Exception` does not catch."""

import asyncio
import signal
import time

from celery import shared_task
from celery.apps.worker import install_worker_term_hard_handler, on_hard_shutdown
from celery.exceptions import WorkerShutdown, WorkerTerminate

from celery_retrykit import RetryTask
from tests.support import ledger


class Halt(BaseException):
    """It can be pickled, but not unpickled."""

    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


class Leave(Halt, SystemExit):
    pass


ERRORS = {
    "exit": SystemExit,
    "interrupt": KeyboardInterrupt,
    "cancelled": asyncio.CancelledError,
    "generator": GeneratorExit,
    "shutdown": WorkerShutdown,
    "terminate": WorkerTerminate,
    "custom": lambda: Halt("stop", "now"),
    "custom exit": lambda: Leave("stop", "now"),
    "group": lambda: BaseExceptionGroup("some", [SystemExit(1), OSError()]),
}
KINDS = [*ERRORS, "timeout", "greenlet"]


def escape(key, kind, password=None):
    import gevent

    ledger.write(key)
    if kind == "timeout":
        with gevent.Timeout(0.01):
            gevent.sleep(60)
    if kind == "greenlet":
        raise gevent.GreenletExit
    if kind == "quoting":
        raise Halt("refused", password)
    raise ERRORS[kind]()


POLICY = {"max_attempts": 2, "backoff": "50ms"}
by_policy = shared_task(name="escape.by_policy", base=RetryTask, policy=POLICY)(escape)
limited = shared_task(name="escape.limited", base=RetryTask, policy=POLICY, time_limit=600)(escape)
plain = shared_task(name="escape.plain")(escape)


def shut_down(*_):
    raise WorkerShutdown(0)


HANDLERS = {
    "celery's last": lambda: install_worker_term_hard_handler(None, sig="SIGINT", callback=on_hard_shutdown),
    "the project's": lambda: signal.signal(signal.SIGINT, shut_down),
}


@shared_task(name="escape.awaits_a_signal", base=RetryTask, policy=POLICY)
def awaits_a_signal(key, handler):
    HANDLERS[handler]()
    ledger.write(key)
    while True:
        time.sleep(0.05)
