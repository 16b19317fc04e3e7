"""Plain tasks with a seeded spread of Celery's retry options, which note all that they and their hooks can see."""

import os
import random
import signal
import time
from copy import copy

from celery import Task, shared_task, signals
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject

from tests.project.app import SITE
from tests.support import ledger

COUNT = 90
OPTIONS = {
    "autoretry_for": [(OSError,), (Exception,), (OSError, KeyError)],
    "dont_autoretry_for": [(KeyError,), (FileNotFoundError,)],
    "max_retries": [0, 1, 2, 5],
    "retry_kwargs": [{"max_retries": 1}, {"max_retries": 4}, {"countdown": 0.3}],
    "retry_backoff": [True, 2],
    "acks_late": [True],
    "throws": [(KeyError,)],
    "serializer": ["pickle"],
    "track_started": [True],
    "ignore_result": [True],
}
#: A script is some of the first, and then one of either, which repeats.
RETRIES = [
    "os",
    "os",
    "missing",
    "key",
    "retry",
    "retry exc",
    "retry kwargs",
    "limit",
    "mutate",
    "own wait",
    "catch",
]
ENDS = ["ok", "ok", "value", "ignore", "reject", "no throw", "twice", "kill", "too slow", "again", "expire"]


def note(task_id, event, **facts):
    ledger.write(str(task_id), event=event, **facts)


class Hooked(Task):
    def __call__(self, *args, **kwargs):
        note(self.request.id, "call")
        return super().__call__(*args, **kwargs)

    def before_start(self, task_id, args, kwargs):
        note(task_id, "before_start")

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note(task_id, "on_retry", error=type(exc))

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(task_id, "on_failure", error=type(exc))

    def on_success(self, retval, task_id, args, kwargs):
        note(task_id, "on_success", result=retval)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note(task_id, "after_return", state=status)


def body(self, script, items, flavour=None):
    request = self.request
    seen = {
        "retries": request.retries,
        "items": list(items),
        "flavour": flavour,
        "has_eta": bool(request.eta),
    }
    note(request.id, "run", limit=self.max_retries, priority=request.delivery_info["priority"], **seen)
    errors = {"os": OSError, "missing": FileNotFoundError, "key": KeyError, "value": ValueError}
    match step := script[min(request.retries, len(script) - 1)]:
        case "retry":
            raise self.retry()
        case "retry exc":
            raise self.retry(exc=TimeoutError(), countdown=0.1 * 2**request.retries)
        case "retry kwargs":
            raise self.retry(kwargs={"flavour": request.retries}, countdown=0)
        case "limit":
            try:
                raise self.retry(max_retries=1)
            finally:
                vars(self).pop("override_max_retries", None)  # Celery lets it leak to the process's next job
        case "mutate":
            items.pop()
            raise OSError
        case "own wait":
            raise self.retry(countdown=getattr(self, "retry_backoff", 1) * self.max_retries / 20)
        case "catch":
            try:
                self.retry()
            except MaxRetriesExceededError as error:
                return f"no retry is left for {error.task_args[1]}"
        case "no throw":
            self.retry(throw=False, args=(["ok"], items))
        case "twice":
            self.retry(throw=False, args=(["ok"], items))
            self.retry(args=(["ok"], []))
        case "again":
            self.apply_async((["ok"], items), task_id=f"{request.id}again")
        case "expire":
            raise self.retry(countdown=1, expires=0.5)
        case "ignore":
            raise Ignore
        case "reject":
            raise Reject("no", requeue=not self.acks_late)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "too slow":
            time.sleep(30)
    if step in errors:
        raise errors[step](step)
    return step


def case(seed):
    """The task's options, and its script."""
    rng = random.Random(seed)
    # Copies, since Celery 5.5 writes into a task's `retry_kwargs`.
    options = {name: copy(rng.choice(values)) for name, values in OPTIONS.items() if rng.random() < 0.45}
    script = [*rng.choices(RETRIES, k=rng.randrange(3)), (RETRIES + ENDS)[seed % len(RETRIES + ENDS)]]
    options |= {"default_retry_delay": rng.choice([0.05, 0.4]), "retry_backoff_max": 1, "retry_jitter": False}
    options |= {"time_limit": 1} if "too slow" in script else {}
    return options | {"base": rng.choice([Task, Hooked])}, script


for _seed in range(COUNT):
    shared_task(name=f"generated.{_seed}", bind=True, **case(_seed)[0])(body)


@shared_task(name="generated.errback")
def errback(request, error, traceback):
    note(request.id, "errback", error=type(error))


def listen(name, describe):
    if SITE:  # in a worker
        getattr(signals, name).connect(lambda **sent: note(event=name, **describe(**sent)), weak=False)


listen("task_received", lambda request, **_: {"task_id": request.id})
listen("task_prerun", lambda task_id, **_: {"task_id": task_id})
listen("task_postrun", lambda task_id, state, **_: {"task_id": task_id, "state": state})
listen("task_success", lambda sender, result, **_: {"task_id": sender.request.id, "result": result})
listen("task_failure", lambda task_id, exception, **_: {"task_id": task_id, "error": type(exception)})
listen(
    "task_retry", lambda request, reason, **_: {"task_id": request.id, "wait": reason.when, "why": reason.exc}
)
listen("task_revoked", lambda request, expired, **_: {"task_id": request.id, "expired": expired})
for _name in ("before_task_publish", "after_task_publish"):
    listen(
        _name,
        lambda headers, body, **_: {
            "task_id": headers["id"],
            "retries": headers["retries"],
            "args": body[:2],
        },
    )
