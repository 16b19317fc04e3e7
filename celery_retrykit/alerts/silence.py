"""What is wrong though no job has failed: queues and workers that stand still, and tasks that miss EXPECT."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from celery_retrykit.alerts.conditions import Condition, given
from celery_retrykit.capture import digest
from celery_retrykit.jobs.successes import last_expected_successes
from celery_retrykit.operations.fleet import Fleet, Queue, has_stopped, in_a_phrase
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import Runtime
from celery_retrykit.settings import matches
from celery_retrykit.stores.alerts import AlertState
from celery_retrykit.stores.worker_status import RunningJob
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import count_of

LOOK_EVERY = 10.0
UNREAD_AFTER, STALLED_AFTER = 60.0, 300.0
#: A queue moves if a reader has begun a job within so many seconds. It is longer than the time between two looks.
MOVED_WITHIN = 30.0
_MOST_NAMED = 4


def unread_queues(fleet: Fleet) -> Iterator[Condition]:
    yield from _out_of_sight(fleet)
    for queue in _with_jobs(fleet):
        if not (queue.readers or fleet.other_readers(queue)):
            detail = (
                f"No worker reads the queue {queue.name!r}, which has {_jobs_in(queue)}. "
                "Start a worker for it, or correct the name where the jobs are sent."
            )
            yield Condition(digest(queue.name), queue.length or 0, given((queue.name, detail)), UNREAD_AFTER)


def stalled_queues(fleet: Fleet) -> Iterator[Condition]:
    def describe(queue: Queue) -> tuple[str, str] | None:
        if fleet.other_readers(queue):  # which may well be moving it
            return None
        still_for = in_words(min(worker.began_nothing_for for worker in queue.readers))
        running = [(job, worker.name) for worker in queue.readers for job in worker.running]
        why = f"Its readers are running {_named(running)}." if running else "Its readers are running nothing."
        return (
            queue.name,
            f"The queue {queue.name!r} has {_jobs_in(queue)}, and none has begun for {still_for}. {why}",
        )

    yield from _out_of_sight(fleet)
    for queue in _with_jobs(fleet):
        if queue.readers and all(worker.began_nothing_for > MOVED_WITHIN for worker in queue.readers):
            after = STALLED_AFTER - MOVED_WITHIN
            yield Condition(digest(queue.name), queue.length or 0, partial(describe, queue), after)


def stuck_workers(fleet: Fleet) -> Iterator[Condition]:
    for worker in filter(has_stopped, fleet.workers):
        detail = (
            f"The main loop of {worker.name} has not turned for {in_words(worker.silent_for)}, "
            "so it takes no job. Restart it."
        )
        jobs = worker.slots_in_use + sum(worker.prefetched.values())
        yield Condition(digest(worker.name), jobs, given((worker.name, detail)))


def missed_successes(fleet: Fleet) -> Iterator[Condition]:
    periods = _periods(fleet.runtime)
    for name, last in last_expected_successes(fleet.runtime, list(periods)).items():
        if (seconds := time.time() - last) > periods[name]:
            since = f"It last did {in_words(seconds)} ago." if last else "No success of it is known."
            detail = f"{name} should succeed every {in_words(periods[name])}. {since}"
            # With no known success, the period counts from the first look that has found this.
            yield Condition(digest(name), 0, given((name, detail)), 0 if last else periods[name])


def long_runs(fleet: Fleet) -> Iterator[Condition]:
    settings, by_task = fleet.runtime.settings, dict[str, list[tuple[RunningJob, str]]]()
    for worker in fleet.workers:
        for job in worker.running:
            if settings.runs_too_long(job.task_name, job.seconds):
                by_task.setdefault(job.task_name, []).append((job, worker.name))
    for name, running in by_task.items():
        longest = in_words(settings.expectation_of(name).longest or 0)
        detail = f"A run of {name} should take at most {longest}. Still running: {_named(running)}."
        yield Condition(digest(name), len(running), given((name, detail)))


SOURCES: dict[str, Callable[[Fleet], Iterator[Condition]]] = {
    "unread": unread_queues,
    "stalled": stalled_queues,
    "stuck": stuck_workers,
    "missed": missed_successes,
    "overrun": long_runs,
}


def standing_alerts(runtime: Runtime) -> list[str]:
    """Those that the leader has raised and that still hold, each in today's words."""
    return [words for _, words in standing_by_kind(runtime)]


def standing_by_kind(runtime: Runtime) -> list[tuple[str, str]]:
    states = runtime.controls.all(AlertState) if runtime.controls else []
    raised, fleet = {(state.about, state.ref) for state in states if state.is_open}, Fleet(runtime)
    return [
        (kind, words[1])
        for kind, source in SOURCES.items()
        if any(about == kind for about, _ in raised)
        for condition in source(fleet)
        if (kind, condition.ref) in raised and (words := condition.describe())
    ]


def _with_jobs(fleet: Fleet) -> list[Queue]:
    return [] if fleet.broker_trouble else [queue for queue in fleet.queues if queue.has_jobs]


def _out_of_sight(fleet: Fleet) -> list[Condition]:
    """While the broker is down, an alert on a queue is neither raised nor cleared."""
    queues = fleet.queues if fleet.broker_trouble else []
    return [Condition(digest(queue.name), 0, lambda: None, after=None) for queue in queues]


def _jobs_in(queue: Queue) -> str:
    return "jobs" if queue.length is None else count_of(queue.length)


def _named(running: list[tuple[RunningJob, str]]) -> str:
    oldest = sorted(running, key=lambda each: -each[0].seconds)[:_MOST_NAMED]
    more = [f"and {len(running) - len(oldest):,} more"] if len(running) > len(oldest) else []
    return ", ".join([*(f"{in_a_phrase(job)} on {worker}" for job, worker in oldest), *more])


def _periods(runtime: Runtime) -> dict[str, float]:
    """By task. A name or a glob that matches none of this process's tasks stands for itself."""
    settings, periods = runtime.settings, {}
    for pattern, expectation in settings.EXPECT.items():
        if expectation.every:
            names = [task.name for task in protected_tasks(runtime.app) if matches(task.name, [pattern])]
            for name in names or [pattern]:
                periods[name] = settings.expectation_of(name).every or expectation.every
    return periods
