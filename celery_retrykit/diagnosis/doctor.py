"""What in this deployment could lose or duplicate a job, and how to mend it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from celery import Celery
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from redis import ResponseError
from redis.exceptions import NoPermissionError

from celery_retrykit.diagnosis.checks import problems, warnings_for
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs.chord_counts import counting_class
from celery_retrykit.log import error_line
from celery_retrykit.messages.envelope import MissingKey, UnreadableMessage
from celery_retrykit.operations.activity import by_whom
from celery_retrykit.operations.backlog import measure_backlog, measure_unsent
from celery_retrykit.operations.controls.fields import in_words_until
from celery_retrykit.operations.controls.overrides import effects
from celery_retrykit.operations.controls.pauses import pauses
from celery_retrykit.operations.doubts import held_back
from celery_retrykit.operations.readiness import has_dispatcher
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import HOW_TO_STORE, Runtime, get_runtime
from celery_retrykit.stores.control_cache import Control
from celery_retrykit.stores.failures import RowFilter
from celery_retrykit.stores.redis import client as redis_client
from celery_retrykit.stores.redis import cluster as redis_cluster
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import count_of
from celery_retrykit.tracking import deployments
from celery_retrykit.tracking.continuity import WHAT_TO_DO
from celery_retrykit.tracking.heartbeat import shows_connections
from celery_retrykit.worker import patches

_SHORTEST_VISIBILITY = 3
_OVERDUE = 30.0
_SAMPLE = 50
#: The one that is not counted, the one that gives up, and some for deploys.
_SPARE_DELIVERIES = 7
#: A healthy send passes through the outbox in less.
_UNSENT_FOR = 1.0


@dataclass(frozen=True)
class Finding:
    #: "danger": jobs can be lost, or are stuck. "warning": they can be late, or run twice.
    level: str
    problem: str
    fix: str


_Check = Callable[[Runtime], Iterator[Finding]]


def examine(app: Celery) -> list[Finding]:
    if errors := problems(app):
        return [
            Finding("danger", str(error), "Workers refuse to start until this is mended.") for error in errors
        ]
    runtime = get_runtime(app)
    checks: dict[str, _Check] = {
        "the broker": _broker,
        "Redis": _redis,
        "the database": _database,
        "the result backend": _result_backend,
    }
    of_the_tables: dict[str, _Check] = {
        "the jobs that are held back": _held_back,
        "the outbox": _outbox,
        "the stores": _backlog,
        "the list of workers": _deaths,
        "other deployments": _neighbours,
        "what is stored": _stored,
        "the pauses and overrides": _controls,
    }
    findings = [Finding("warning", *warning) for warning in warnings_for(app)]
    findings += [
        Finding("warning", f"The patch {patch.name!r} is off, so {patch.without}.", "Take it out of DISABLE.")
        for patch in patches.relevant(runtime)
        if not patches.is_on(runtime, patch.name)
    ]
    for subject, check in (checks | of_the_tables).items():
        try:
            if subject in checks or not (runtime.database and runtime.database.unapplied_migrations()):
                findings.extend(check(runtime))
        except Exception as error:
            problem = f"Cannot check {subject}: {error_line(error)}"
            findings.append(
                Finding("danger", problem, "See that it is running, and that settings point to it.")
            )
    return findings


def _broker(runtime: Runtime) -> Iterator[Finding]:
    broker, conf = runtime.broker, runtime.app.conf
    if not broker.is_tested:
        problem = (
            f"The broker's transport is {broker.name!r}, on which no guarantee is tested. Policies, rows, parking and "
            "the outbox do not depend on it, and a message is acknowledged only once its job is safe. But a killed "
            "worker's job comes back only if the transport delivers it again; it is bounded, and kept from running "
            "twice, only if the transport marks it as redelivered; and a long run is not kept from other workers."
        )
        yield Finding("warning", problem, "Use Redis, Valkey, RabbitMQ or SQS.")
    if broker.needs_confirms and not conf.broker_transport_options.get("confirm_publish"):
        yield Finding(
            "danger",
            "Publisher confirms are off. Retries are safe anyway, but a job that Celery sends by itself, "
            "and not through the outbox, can vanish without an error.",
            "Set broker_transport_options = {'confirm_publish': True}.",
        )
    if broker.needs_confirms and conf.task_default_delivery_mode in (1, "transient"):
        problem = "Messages are transient, so a restart of RabbitMQ drops them."
        yield Finding("danger", problem, "Remove task_default_delivery_mode.")
    if broker.is_redis:
        yield from _visibility(broker.visibility_timeout or 0, conf.broker_transport_options)
    if not runtime.parking:
        problem = "There is nowhere to park long waits, so they pass in workers' memory."
        yield Finding("warning", problem, "Set REDIS_URL, or add 'django_retrykit' to INSTALLED_APPS.")
    consumed = set(runtime.app.amqp.queues)
    for queue in sorted(
        {cover_of(task).policy.retry_queue or "" for task in protected_tasks(runtime.app)} - {""}
    ):
        if queue not in consumed:
            problem = f"Retries go to the queue {queue!r}, which workers do not read unless they are told to."
            yield Finding("warning", problem, f"Add it to task_queues, or start a worker with -Q {queue}.")
    with broker.connection.clone() as connection:
        connection.ensure_connection(max_retries=len(connection.alt))
        crashes = max((cover_of(task).policy.max_crashes for task in protected_tasks(runtime.app)), default=0)
        for warning in broker.warnings_for(connection.default_channel, max(crashes, 2) + _SPARE_DELIVERIES):
            yield Finding("warning", *warning)


def _visibility(timeout: float, options: dict[str, Any]) -> Iterator[Finding]:
    if not options.get("ack_emulation", True):
        yield Finding(
            "danger", "ack_emulation is off, so a killed worker's jobs are lost.", "Remove that option."
        )
    elif timeout < _SHORTEST_VISIBILITY:
        problem = (
            f"The visibility timeout is {in_words(timeout)}: a short stall makes running jobs run twice."
        )
        yield Finding("warning", problem, "Remove visibility_timeout from broker_transport_options.")


def _result_backend(runtime: Runtime) -> Iterator[Finding]:
    backend = runtime.app.backend
    if isinstance(backend, DisabledBackend) or (runtime.chords and counting_class(backend)):
        return
    fix = "If you use chords, use the Redis backend or django-celery-results."
    if isinstance(backend, RPCBackend):
        problem = "Celery cannot run a chord on the rpc result backend. A requeue does resume a chain."
        yield Finding("warning", problem, fix)
        return
    where = f"with the result backend {type(backend).__name__}" if runtime.chords else "anywhere"
    problem = (
        f"retrykit cannot keep a record of chords {where}. A requeue resumes a chain. It completes a chord only if "
        "the member has `hold_chord`, and only until the other results expire. A body that never runs gets no row."
    )
    yield Finding("warning", problem, fix if runtime.chords else HOW_TO_STORE)


def _deaths(runtime: Runtime) -> Iterator[Finding]:
    if runtime.workers and not shows_connections(runtime.workers):
        problem = "The store does not show whether a worker is connected, so a killed worker's jobs wait for an hour."
        fix = f"On Redis, allow SUBSCRIBE and PUBSUB NUMSUB for the channels {runtime.prefix}:*."
        yield Finding("warning", problem, fix)


def _redis(runtime: Runtime) -> Iterator[Finding]:
    url, name = runtime.settings.REDIS_URL, "The broker's Redis"
    if runtime.broker.is_redis:
        client = redis_client.from_broker(runtime.broker.connection)
        prefix = runtime.broker.connection.transport_options.get("global_keyprefix", "")
        yield from _refusal(
            name,
            "a worker that dies as it fetches can lose a job",
            partial(redis_client.try_fetching, client, prefix),
        )
        yield from _redis_server(name, client)
    if url and runtime.app.conf.broker_url != url:
        name = "The Redis at REDIS_URL"
        yield from _redis_server(name, runtime.redis, url.startswith(redis_cluster.SCHEMES))
    if runtime.redis_parking:
        yield from _refusal(name, "no job is parked there", runtime.redis_parking.check)


def _refusal(name: str, effect: str, try_it: Callable[[], None]) -> Iterator[Finding]:
    try:
        try_it()
    except ResponseError as error:
        if isinstance(error, NoPermissionError):
            what, fix = (
                "scripts or keys to this user",
                "Allow them: ACL SETUSER name +@scripting, and its keys.",
            )
        elif "unknown" in str(error).lower():
            what, fix = "a command that retrykit needs", "Use Redis 6.2 or later, with no command renamed."
        else:
            what, fix = "what retrykit runs", "See the server's error."
        yield Finding("danger", f"{name} refuses {what}, so {effect}: {error_line(error)}", fix)


def _redis_server(name: str, client: redis_client.Client, is_cluster: bool = False) -> Iterator[Finding]:
    try:
        info = client.info()
    except ResponseError:
        problem = f"{name} does not tell how it is set up."
        yield Finding("warning", problem, "See that appendonly is yes, and maxmemory-policy is noeviction.")
        return
    if info.get("cluster_enabled") and not is_cluster:
        problem = f"{name} is one node of a cluster, which refuses the keys of the others."
        yield Finding(
            "danger",
            problem,
            "Start REDIS_URL with redis+cluster://. A broker needs a Redis that is no cluster.",
        )
    if not info.get("aof_enabled"):
        try:
            snapshots = bool(client.config_get("save").get("save"))
        except ResponseError:  # hosted servers hide CONFIG
            snapshots = True
        loss = (
            "the jobs since its last snapshot, if it takes any"
            if snapshots
            else "every queued and parked job"
        )
        problem = f"{name} has no append-only persistence: a crash loses {loss}."
        yield Finding("danger", problem, "Set appendonly yes.")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        # Jobs' keys never expire, so a volatile policy takes only results, small facts and guards.
        level = "danger" if policy.startswith("allkeys") else "warning"
        problem = f"{name} has maxmemory-policy {policy}, and deletes keys when it is full."
        yield Finding(level, problem, "Set maxmemory-policy noeviction.")


def _database(runtime: Runtime) -> Iterator[Finding]:
    if runtime.database and (missing := runtime.database.unapplied_migrations()):
        problem = f"Migrations are missing ({', '.join(missing)}), so no row can be written."
        yield Finding("danger", problem, f"Run: manage.py migrate --database {runtime.database.alias}")


def _held_back(runtime: Runtime) -> Iterator[Finding]:
    if found := held_back(runtime):
        yield Finding("danger", f"{found.doubt.explanation} {found.summary}", WHAT_TO_DO)


def _outbox(runtime: Runtime) -> Iterator[Finding]:
    if runtime.database is None:
        return
    if (unsent := measure_unsent(runtime)) and (age := time.time() - unsent.since) > _UNSENT_FOR:
        problem = f"The outbox has {count_of(unsent.jobs, 'unsent job')}, for up to {in_words(age)}."
        fix = "See that the broker is up, and that a worker or a dispatcher is running."
        yield Finding("danger" if age > _OVERDUE else "warning", problem, fix)


def _neighbours(runtime: Runtime) -> Iterator[Finding]:
    deployments.sign_in(runtime)
    for name in sorted(deployments.others(runtime)):
        is_apart = name and runtime.scope.environment and name != runtime.scope.environment
        which = f"Another deployment{f' ({name!r})' if name else ''} shares the key prefix {runtime.prefix!r}"
        effect = (
            "Each sends only its own jobs, but sees the other's."
            if is_apart
            else "Each can send and cancel the other's jobs."
        )
        fix = (
            "Give each a KEY_PREFIX or a Redis database of its own"
            + (", and an ENVIRONMENT" if not is_apart else "")
            + "."
        )
        yield Finding("warning" if is_apart else "danger", f"{which}. {effect}", fix)


def _stored(runtime: Runtime) -> Iterator[Finding]:
    """Goes by the newest rows and the soonest parked jobs."""
    if runtime.failures is None:
        return
    rows = [row for row in islice(runtime.failures.find(RowFilter()), _SAMPLE) if row.reason != Reason.ERASED]
    parked = [
        full
        for store in runtime.parking
        for job in islice(store.waiting(), _SAMPLE)
        if (full := store.peek(job.key))
    ]
    scope, missing = runtime.scope, set[str]()
    own = [runtime.failures.message(row.job_id) for row in rows if not scope.is_foreign(row.environment)]
    own += [job.message for job in parked if not scope.is_foreign(job.environment)]
    for message in own:
        try:
            runtime.codec.load(message)
        except UnreadableMessage as error:
            missing |= {str(error)} if isinstance(error, MissingKey) else set()
    for problem in sorted(missing):
        yield Finding(
            "danger", f"Some jobs wait for a key. {problem}", "Add that key. Nothing is lost meanwhile."
        )
    if scope.keyring and not missing and not all(map(runtime.codec.has_current_key, own)):
        yield Finding(
            "warning", "Some jobs are not encrypted with the first key.", "Run: retrykit rotate-keys"
        )
    for name in sorted({job.environment for job in parked if scope.is_foreign(job.environment)}):
        problem = f"Some parked jobs belong to the environment {name!r}, and nothing here sends them."
        yield Finding(
            "warning", problem, "To take them over: retrykit waiting --task '*' --run-now --any-environment"
        )


def _controls(runtime: Runtime) -> Iterator[Finding]:
    def who(control: Control) -> str:
        return f"{by_whom(control.by)}, {in_words_until(control)}" + (
            f" ({control.reason})" if control.reason else ""
        )

    for pause in filter(lambda each: each.is_on, pauses(runtime)):
        yield Finding("warning", f"{pause.title} is paused {who(pause)}.", "To end that: retrykit resume")
    for effect in effects(runtime):
        control, differences = effect.override, "; ".join(effect.differences)
        problem = f"The policy of {control.name} is overridden {who(control)}: {differences}."
        yield Finding(
            "warning", problem, "Put that in the settings, or end it: retrykit override NAME --clear"
        )


def _backlog(runtime: Runtime) -> Iterator[Finding]:
    limit = time.time() - _OVERDUE
    lateness = measure_backlog(runtime).lateness
    stuck = [f"Parked jobs are overdue by up to {in_words(lateness)}"] if lateness > _OVERDUE else []
    if runtime.failures and runtime.failures.unsent(limit, 1):
        stuck.append("Requeued jobs have not been sent")
    for problem in stuck:
        if has_dispatcher(runtime):
            yield Finding("warning", f"{problem}, though a dispatcher is alive.", "Read the workers' logs.")
        else:
            fix = "Start a worker, or: celery -A proj retrykit dispatch"
            yield Finding("danger", f"{problem}, and no dispatcher is alive.", fix)
