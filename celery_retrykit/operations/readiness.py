"""Whether anything is there to carry an action out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from celery_retrykit.health import DEADLINE
from celery_retrykit.jobs import presence
from celery_retrykit.log import error_line
from celery_retrykit.operations.backlog import LATE, measure_lateness
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import Runtime

_MOST_QUEUES = 10


def broker_trouble(runtime: Runtime) -> str | None:
    try:
        runtime.publisher.within(DEADLINE, runtime.publisher.ping)
    except Exception as error:
        address = runtime.broker.connection.as_uri().partition("?")[0]  # it masks the password
        return f"The broker at {address} takes no message ({error_line(error)})."
    return None


def obstacles(runtime: Runtime, queues: Sequence[str] = ()) -> list[str]:
    """Why a job that is sent now, to one of these queues, would not run. Never raises."""
    if runtime.app.conf.task_always_eager:
        return []
    if trouble := broker_trouble(runtime):
        return [f"{trouble} What you send is kept, and goes out when it is back."]
    with suppress(Exception):
        if not presence.has_dispatcher(runtime):
            return [
                "No worker or dispatcher is alive, so no job runs, and no waiting job is sent. Start a worker."
            ]
        if not presence.has_worker(runtime):
            return ["No worker is alive, so no job runs. Start one."]
        unread = presence.unread(runtime, list(dict.fromkeys(filter(None, queues)))[:_MOST_QUEUES])
        return [f"No worker reads the queue {queue!r}, so its jobs do not run." for queue in unread]
    return ["Cannot tell whether a worker is alive, since the store of their heartbeats does not answer."]


def health(runtime: Runtime) -> dict[str, str | None]:
    """For each thing that jobs depend on, what is wrong with it. No check waits for more than two seconds."""
    runtime = runtime.detached

    def lateness() -> str | None:
        seconds = measure_lateness(runtime)
        return f"Waiting jobs are up to {in_words(seconds)} overdue." if seconds > LATE else None

    def answers(ask: Callable[[], object]) -> None:
        ask()

    checks: dict[str, Callable[[], str | None]] = {"broker": partial(broker_trouble, runtime)}
    if runtime.redis:
        checks["redis"] = partial(answers, runtime.redis.ping)
    if runtime.database:
        checks["database"] = partial(answers, partial(runtime.database.failures.get, ""))
    if runtime.counters:
        checks["workers"] = lambda: None if presence.has_worker(runtime) else "No worker is alive."
        checks["lateness"] = lateness
    found = {}
    for name, check in checks.items():
        try:
            found[name] = check()
        except Exception as error:
            found[name] = f"Cannot check: {error_line(error)}"
    return found
