"""Tasks as teams write them, with no word of retrykit in their definitions. They follow a script, as in tasks.py."""

import hmac
import pickle

from celery import Task, current_app, shared_task, signals
from celery.worker.request import Request
from kombu import serialization

from celery_retrykit import RetryTask, current_context
from tests.project.tasks import perform
from tests.support import ledger


def follow(self, key, script):
    runs = ledger.count(key)
    ledger.write(
        key, task=self.name, retries=self.request.retries, eta=self.request.eta, limit=self.max_retries
    )
    return perform(key, script[min(runs, len(script) - 1)])


def declare(name, **options):
    return shared_task(name=name, bind=True, **options)(follow)


RETRYING = {"autoretry_for": (OSError,), "max_retries": 2, "default_retry_delay": 0.05}

mail = declare("shop.mail")
late = declare("shop.late", acks_late=True)
looping = declare("shop.looping", acks_late=True, reject_on_worker_lost=True)
retrying = declare("shop.retrying", **RETRYING)
slowly = declare("shop.slowly", **RETRYING | {"default_retry_delay": 3600})
ruled = declare("ruled.own", **RETRYING)
left_out = declare("shop.left_out")
payment = declare(
    "ours.payment", base=RetryTask, acks_late=False, policy={"max_attempts": 3, "backoff": "50ms"}
)
with_options = declare("ours.with_options", base=RetryTask, **RETRYING)


@shared_task(name="ruled.aware")
def aware(key):
    context = current_context()
    ledger.write(key, attempt=context.attempt)
    if not context.is_last_attempt:
        raise KeyError(key)
    return context.attempt


class Noting(Request):
    def on_failure(self, *args, **kwargs):
        ledger.write(f"{self.args[0]}.request")
        super().on_failure(*args, **kwargs)


class Report(Task):
    name, Request = "shop.report", Noting
    #: Not retrykit's, whatever they are called.
    policy = "weekly"

    def recover(self):
        raise AssertionError

    def run(self, key, script):
        return follow(self, key, script)


class InAContext(Task):
    def __call__(self, *args, **kwargs):
        ledger.write(f"{args[0]}.context")
        return super().__call__(*args, **kwargs)


@signals.celeryd_after_setup.connect
@signals.worker_process_init.connect
def register_late(**_):
    if Report.name not in current_app.tasks:
        current_app.register_task(Report())


def _sign(data):
    return hmac.digest(b"secret", data, "sha256") + data


def _open(signed):
    assert signed == _sign(signed[32:])
    return pickle.loads(signed[32:])


serialization.register(
    "signed", lambda value: _sign(pickle.dumps(value)), _open, "application/x-signed", "binary"
)
signed = declare("shop.signed", serializer="signed", **RETRYING)
