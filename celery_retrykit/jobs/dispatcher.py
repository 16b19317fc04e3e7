"""Moving due jobs from the stores to the broker. Any number of dispatchers may run, and any may be killed."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from celery_retrykit.capture import capture, digest
from celery_retrykit.jobs import requeue, revocations, rows
from celery_retrykit.jobs.batches import run_batches
from celery_retrykit.jobs.envelope import Envelope, NewerFormat, UnreadableMessage, route_to
from celery_retrykit.jobs.header import Ending, Header, tie
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.jobs.publisher import BrokerUnavailable
from celery_retrykit.jobs.retention import prune
from celery_retrykit.log import warn_rarely
from celery_retrykit.policy.decision import Reason
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.parking import Parked, ParkingStore

BATCH = 100
#: A killed dispatcher's batch is sent by another after this long.
LEASE = 10.0
_HURRIED = 10
_POLL = 0.25
_SLOW_POLL = 0.5
_AFTER_ERROR = 1.0
_SKIP_FOR = 15.0

_HEARTBEAT = "dispatcher"
_HEARTBEAT_EVERY = 5.0

#: Does a bounded piece of work, and returns the seconds until it should be called again.
Duty = Callable[[], float]


def duties(kit: Kit) -> list[dict[str, Duty]]:
    """The dispatcher's work by name, in a group for each thread.

    Apart, so that neither a store's outage nor a slow mail server delays the rest; together, since each thread
    keeps a database connection.
    """
    on_redis: dict[str, Duty] = {}
    urgent: dict[str, Duty] = {}
    chores: dict[str, Duty] = {}
    if (parking := kit.redis_parking) and (guards := kit.redis_guards):
        on_redis = {
            "guards": lambda: 0 if guards.tick() else _POLL,
            "parked in Redis": partial(dispatch_due, kit, parking),
        }
    if kit.failures:
        urgent |= {"requeues": _Upkeep(kit), "batches": partial(run_batches, kit)}
        chores["retention"] = partial(prune, kit)
    if kit.database:
        urgent["parked in the database"] = partial(dispatch_due, kit, kit.database.parking, _SLOW_POLL)
        chores |= kit.database.duties()
    return [group for group in (on_redis, urgent, chores) if group]


def is_alive(kit: Kit) -> bool:
    """Whether any dispatcher has been seen lately."""
    return bool(kit.marks and kit.marks.present([_HEARTBEAT]))


def dispatch_due(kit: Kit, store: ParkingStore, poll: float = _POLL) -> float:
    jobs = store.lease(BATCH, LEASE)
    try:
        return 0 if (jobs and not _send_leased(kit, store, jobs)) or len(jobs) == BATCH else poll
    except BrokerUnavailable as error:
        warn_rarely("The broker is down; parked jobs wait for it", error)
        return _AFTER_ERROR


def hurry(kit: Kit, keys: Sequence[str]) -> None:
    """Send the first few of the jobs that a guard has just woken, rather than wait for a dispatcher."""
    try:
        if (store := kit.redis_parking) and (
            jobs := [j for key in keys[:_HURRIED] if (j := store.claim(key, LEASE))]
        ):
            _send_leased(kit, store, jobs)
    except Exception as error:
        warn_rarely("Cannot send a woken job now; a dispatcher will", error)


def _send_leased(kit: Kit, store: ParkingStore, jobs: list[Parked]) -> bool:
    """Send jobs, and give back those that there was no time for. True if there were none."""
    deadline = time.monotonic() + LEASE / 2
    pending = list(jobs)
    revoked = _revoked_among(kit, pending)
    sent: list[Parked] = []
    try:
        while pending and time.monotonic() < deadline:
            if _dispatch(kit, store, pending[0], pending[0].task_id in revoked):
                sent.append(pending[0])
            del pending[0]
    finally:
        store.remove(sent)
        if pending:
            store.release(pending, 0)
    return not pending


def _revoked_among(kit: Kit, jobs: list[Parked]) -> set[str]:
    try:
        return revocations.revoked(kit, [job.task_id for job in jobs])
    except Exception as error:
        warn_rarely("Cannot check parked jobs for revocations", error)
        return set()


def _dispatch(kit: Kit, store: ParkingStore, job: Parked, revoked: bool) -> bool:
    """Whether the job is safe elsewhere now. One that fails by itself is set aside, and blocks no other."""
    try:
        if revoked:
            revocations.drop(kit, store, job)
        elif envelope := _open(kit, job):
            kit.publisher.publish(envelope)
    except BrokerUnavailable:
        raise
    except Exception as error:
        warn_rarely("Cannot send a parked job; it stays parked", error)
        store.release([job], _SKIP_FOR if isinstance(error, NewerFormat) else _AFTER_ERROR * 5)
        return False
    return True


def _open(kit: Kit, job: Parked) -> Envelope | None:
    """The job's envelope. A damaged one gets a row instead, with the bytes that were found."""
    try:
        return Envelope.from_bytes(job.message)
    except NewerFormat:
        raise
    except UnreadableMessage as error:
        headers, route = {"id": job.task_id, "task": job.task_name}, route_to(kit.app.conf.task_default_queue)
        wreck = Envelope(job.message, "application/data", "binary", headers, {}, route)
        wreck = wreck.with_headers(Header(job=digest(job.key, job.token), task=tie(job.task_id)))
        rows.record(kit, wreck, Ending(status=Status.FAILED, reason=Reason.UNDECODABLE, error=capture(error)))
        return None


class _Upkeep:
    """Sends requeues whose own publish did not happen, and shows that a dispatcher is alive."""

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.next_heartbeat = 0.0

    def __call__(self) -> float:
        kit = self.kit
        if kit.marks and time.monotonic() >= self.next_heartbeat:
            self.next_heartbeat = time.monotonic() + _HEARTBEAT_EVERY
            kit.marks.bump(_HEARTBEAT, 4 * _HEARTBEAT_EVERY)
        sent = 0
        for job_id in kit.need_failures().unsent(time.time(), BATCH):
            try:
                requeue.send_owed(kit, job_id)
                sent += 1
            except Exception as error:
                warn_rarely("Cannot send a requeued job; it will be tried again", error)
                if isinstance(error, BrokerUnavailable):
                    break
        return 0 if sent == BATCH else _AFTER_ERROR
