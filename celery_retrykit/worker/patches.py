"""All that retrykit changes in a worker.

A patch's module has `probe()`, which raises if a part of Celery or kombu that it relies on has moved, and
`install(worker)`. The modules are imported late, so that a name that has moved fails a probe, and not an import.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import celery
import kombu

from celery_retrykit.jobs.chord_counts import counting_class
from celery_retrykit.log import error_line
from celery_retrykit.policy.errors import PolicyError, brief, suggest
from celery_retrykit.runtime import Runtime, get_runtime


@dataclass(frozen=True)
class Patch:
    name: str
    module: str
    #: What it changes, and why.
    reason: str
    #: What is lost when DISABLE names it. None if retrykit cannot work without it.
    without: str | None
    applies: Callable[[Runtime], bool] = lambda runtime: True

    def load(self) -> Any:
        return import_module(f"celery_retrykit.worker.{self.module}")

    def problem(self) -> PolicyError | None:
        try:
            self.load().probe()
        except Exception as error:
            fix = "Upgrade retrykit, or go back to a Celery and kombu that it supports."
            if self.without:
                fix += f" Or add {self.name!r} to DISABLE; then {self.without}."
            versions = f"Celery {celery.__version__} and kombu {kombu.__version__}"
            return PolicyError(
                f"does not fit {versions} ({error_line(error)}). {fix}", owner=f"Patch {self.name!r}"
            )
        return None


PATCHES = (
    Patch(
        "protected-tasks",
        "protected_tasks",
        "Wraps each protected task's tracer and Request, because Celery acknowledges a message whatever goes wrong",
        None,
    ),
    Patch(
        "first-eta",
        "receiving.first_eta",
        "Parks a protected task's message if its ETA is far off, because Celery would keep it in memory",
        "such a job waits in a worker's memory, and on RabbitMQ can outlast the consumer timeout",
        lambda runtime: bool(runtime.parking),
    ),
    Patch(
        "redis-fetch",
        "redis.fetch",
        "Takes each message with a script, because kombu's BRPOP has it in the worker's memory alone for a moment",
        "a worker that dies as it fetches loses that job, and its others wait for the visibility timeout",
        lambda runtime: runtime.broker.emulates_acks,
    ),
    Patch(
        "redis-acks",
        "redis.acks",
        "Keeps a live worker's messages hidden, and outlives a Redis that is down or full, which kombu does not",
        "a long run is repeated and a killed worker's jobs wait, both by the visibility timeout, and a worker can "
        "exit when Redis stops or is full",
        lambda runtime: runtime.broker.emulates_acks,
    ),
    Patch(
        "redis-client",
        "redis.client",
        "Keeps one Redis client for each channel, and pushes a backlog at once; kombu makes one for each command",
        "each retry and each acknowledgement costs more CPU, and a backlog is sent more slowly",
        lambda runtime: runtime.broker.is_redis,
    ),
    Patch(
        "sqs-visibility",
        "sqs_visibility",
        "Keeps a live worker's messages hidden on SQS, and marks those that come again, which kombu does not",
        None,
        lambda runtime: runtime.broker.name == "sqs",
    ),
    Patch(
        "dead-connections",
        "dead_connections",
        "Gives the main loop's connections to the broker a timeout, because kombu waits for an answer for ever",
        "a worker whose connection is half-open can stand still until it is restarted",
        lambda runtime: runtime.broker.name in ("redis", "amqp"),
    ),
    Patch(
        "unknown-messages",
        "receiving.unknown_messages",
        "Replaces five handlers of the consumer, because they drop a message that no task can take",
        "an unknown task's message, or an undecodable one, gets no row",
        lambda runtime: runtime.failures is not None,
    ),
    Patch(
        "revoke",
        "revokes",
        "Wraps the revoke and terminate commands, because they reach only the jobs that a worker holds",
        "a revoked job stays parked, and runs if the workers have restarted by then",
    ),
    Patch(
        "nested-chords",
        "workflows.nested_chords",
        "Wraps the backend's failing of a chord, because Celery does not tell the chord around it",
        "a chord waits for ever once a chord inside it has failed",
    ),
    Patch(
        "chords",
        "workflows.chords",
        "Keeps a record of each chord beside the backend's count, because Celery forgets a chord or fails it for good",
        "a chord is lost once its keys expire, and a requeue completes only one that `hold_chord` has held",
        lambda runtime: bool(runtime.chords and counting_class(runtime.app.backend)),
    ),
    Patch(
        "pool-flush",
        "prefork.running_jobs",
        "Wraps three methods of the prefork pool, because Celery forgets jobs that its children have",
        "a shutdown, a lost connection or two children that exit at once can make a job run twice",
    ),
    Patch(
        "child-sigterm",
        "prefork.sigterm",
        "Lets a child finish a protected job when SIGTERM goes to the whole worker, because billiard would exit",
        "such a signal cuts the job short, and it runs again",
    ),
    Patch(
        "retry-info",
        "runs.retry_info",
        "Leaves Celery's own frames out of the traceback of a retry, because copying them is a third of its cost",
        "each retry costs more CPU",
    ),
    Patch(
        "gc-freeze",
        "prefork.memory",
        "Calls gc.freeze() before the first fork, because a full collection unshares the imported modules",
        "each prefork process grows by about 20 MiB once jobs fail",
    ),
)


def relevant(runtime: Runtime) -> list[Patch]:
    return [patch for patch in PATCHES if patch.applies(runtime)]


def active(runtime: Runtime) -> list[Patch]:
    return [patch for patch in relevant(runtime) if is_on(runtime, patch.name)]


def is_on(runtime: Runtime, name: str) -> bool:
    return name not in runtime.settings.DISABLE


def problems(app: celery.Celery) -> list[PolicyError]:
    """What is wrong with DISABLE, and which patches do not fit. The other settings must be right."""
    runtime, optional = get_runtime(app), [patch.name for patch in PATCHES if patch.without]
    found = [problem for patch in active(runtime) if (problem := patch.problem())]
    for name in sorted(set(runtime.settings.DISABLE) - set(optional)):
        is_needed = any(patch.name == name for patch in PATCHES)
        why = (
            "is what makes a RetryTask retry." if is_needed else f"is not a patch. {suggest(name, optional)}"
        )
        found.append(PolicyError(f"{brief(name)} {why}", "DISABLE", "RETRYKIT"))
    return found


def speed_up_publishing(runtime: Runtime) -> None:
    """The one patch that a dispatcher with no worker has a use for."""
    for patch in active(runtime):
        if patch.name == "redis-client" and not patch.problem():
            patch.load().speed_up(runtime.publisher)
