"""Whether anything is there to carry an action out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from celery_retrykit.jobs import untracked
from celery_retrykit.operations.backlog import LATE, measure_lateness
from celery_retrykit.operations.doubts import held_back
from celery_retrykit.outages.health import DEADLINE
from celery_retrykit.outages.reporting import report_failure, unless_down
from celery_retrykit.outages.words import REDIS_IS_DOWN, cannot_reach, reason_in
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import Runtime

_MOST_QUEUES = 10
_THE_BROKER = "The broker at"


def has_dispatcher(runtime: Runtime) -> bool:
    return bool(runtime.dispatchers and runtime.dispatchers.live())


def _has_worker(runtime: Runtime) -> bool:
    return bool(runtime.dispatchers and any(each.is_worker for each in runtime.dispatchers.live()))


def queues_being_read(runtime: Runtime) -> set[str]:
    """By live workers with retrykit. It is empty if that is not known."""
    with suppress(Exception):
        return set(runtime.dispatchers.queues()) if runtime.dispatchers else set()
    return set()


def broker_trouble(runtime: Runtime) -> str | None:
    try:
        runtime.publisher.within(DEADLINE, runtime.publisher.ping)
    except Exception as error:
        report_failure("Cannot send to the broker", error)
        address = runtime.broker.connection.as_uri().partition("?")[0]  # it masks the password
        return f"{_THE_BROKER} {address} takes no message{reason_in(error)}."
    return None


def obstacles(runtime: Runtime, queues: Sequence[str] = ()) -> list[str]:
    """Why a job that is sent now, to one of these queues, would not run. Never raises."""
    if runtime.app.conf.task_always_eager:
        return []
    if trouble := broker_trouble(runtime):
        return [f"{trouble} What you send is kept, and goes out when it is back."]
    try:
        if not has_dispatcher(runtime):
            return [
                "No worker or dispatcher is alive, so no job runs, and no waiting job is sent. Start a worker."
            ]
        if not _has_worker(runtime):
            return ["No worker is alive, so no job runs. Start one."]
        read = runtime.dispatchers.queues() if runtime.dispatchers else set()
        unread = [queue for queue in dict.fromkeys(queues) if queue and queue not in read][:_MOST_QUEUES]
        return [f"No worker reads the queue {queue!r}, so its jobs do not run." for queue in unread]
    except Exception as error:
        return [cannot_reach("the list of workers", error)]


def one_for_each_server(runtime: Runtime, troubles: Sequence[str]) -> list[str]:
    """If Redis is the broker too, the sentence on the broker says it all."""
    is_said = runtime.settings.REDIS_URL is None and any(each.startswith(_THE_BROKER) for each in troubles)
    return [each for each in dict.fromkeys(troubles) if not (is_said and each == REDIS_IS_DOWN)]


def health(runtime: Runtime, alerts: Callable[[Runtime], list[str]]) -> dict[str, str | None]:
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
    if runtime.dispatchers:
        checks["workers"] = lambda: None if _has_worker(runtime) else "No worker is alive."
        checks["lateness"] = lateness
        checks["silence"] = lambda: "\n  ".join(alerts(runtime)) or None
    found = {}
    for name, check in checks.items():
        try:
            found[name] = check()
        except Exception as error:
            found[name] = f"Cannot check{reason_in(error) or ', since a server does not answer'}."
    if runtime.tracks_jobs and (since_when := untracked.trouble(runtime)):
        found["tracking"] = since_when
    if runtime.database and not found["database"]:
        with unless_down("Cannot check for jobs that are held back"):
            if held := held_back(runtime):
                found["held_back"] = held.words
    return found
