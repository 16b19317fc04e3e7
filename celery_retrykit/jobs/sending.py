"""Sending a job on to its next run: by way of the broker, or of a parking store."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from celery_retrykit.capture import ErrorText, digest
from celery_retrykit.jobs import revocations, tombstones
from celery_retrykit.jobs.describing import describe
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.codec import Codec
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage
from celery_retrykit.messages.header import Header, tie
from celery_retrykit.messages.work import Report, ResultToReport
from celery_retrykit.policy.guards import HOLDERS
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.index import SHORTEST_PREFIX, About, facet, id_facet, spellings
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.text import one_line

#: The longest wait on an ETA when a long wait cannot be parked.
_HOP = 30.0
#: An idle dispatcher looks at each store at least this often. It is told of a job that is due sooner.
LONGEST_POLL = 0.5


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message that must be kept somewhere before the one that it replaces is acknowledged."""

    envelope: Envelope
    due: float
    why: str = "retry"
    #: Called once the broker or a parking store has the message.
    when_kept: Callable[[], object] | None = None
    #: In place of its queue's.
    lane: str = ""

    @property
    def wait(self) -> float:
        return max(0.0, self.due - time.time())

    def parked(self, codec: Codec, about: About | None = None) -> Parked:
        envelope = self.envelope
        return Parked(
            key=parking_key(envelope.header()),
            task_id=one_line(envelope.task_id, 255),
            task_name=one_line(envelope.task_name, 255),
            why=self.why,
            lane=self.lane or digest(envelope.route.queue)[:8],
            message=codec.dump(envelope),
            since=time.time(),
            about=about,
        )

    def described(self, runtime: Runtime) -> Parked:
        """With what it is found by. One that only a worker may open is indexed later, by a worker."""
        is_now = runtime.is_worker or self.envelope.is_safe_to_open
        return self.parked(
            runtime.codec, describe_parked(runtime, self.envelope, self.why) if is_now else None
        )


def describe_parked(runtime: Runtime, envelope: Envelope, why: str) -> About:
    """A parking store has no columns to filter by, so each filter has a term."""
    last = envelope.header().history[-1:]
    error = "".join(f"{each.error_type.rpartition('.')[2]} {each.message}" for each in last)
    about, task_id = describe(runtime, envelope, error), envelope.task_id
    facets = (
        facet("task", envelope.task_name),
        facet("state", state_of(why)),
        spellings(facet("part", about.part), runtime.scope.keyring)[0],
    )
    ids = (id_facet(task_id), id_facet(task_id[:SHORTEST_PREFIX]))
    return replace(about, terms=(*about.terms, *facets, *ids))


def state_of(why: str) -> str:
    return "held" if why.startswith(HOLDERS) else why


def parking_key(header: Header) -> str:
    """Copies of a job merge under it. One that may be dropped as a duplicate must not replace the real one."""
    return f"{header.task}.{uuid4().hex if header.is_doubtful else header.job}.{header.generation}"


def parking_key_of(row: Row) -> str:
    return f"{tie(row.task_id)}.{row.job_id}.{row.generation}"


def must_park(runtime: Runtime, outgoing: Outgoing) -> bool:
    wait = outgoing.wait
    # A temporary queue goes away with its worker, and whatever waits in it.
    is_safe = runtime.broker.eta_is_safe(wait) and outgoing.envelope.route.kind != "temporary"
    return wait > 0 and (wait > runtime.settings.PARK_AFTER or not is_safe)


def send(runtime: Runtime, outgoing: Outgoing) -> None:
    """Keep the message in the best place that will take it. Raises if none does."""
    parking = [partial(park, runtime, store, outgoing) for store in runtime.parking]
    if must_park(runtime, outgoing):
        first_that_works([*parking, partial(_hop, runtime, outgoing)])
    else:
        first_that_works([partial(runtime.publisher.publish, outgoing.envelope, outgoing.wait), *parking])
    if outgoing.when_kept:
        outgoing.when_kept()


def first_that_works(ways: list[Callable[[], None]] | list[partial[None]]) -> None:
    for way in ways[:-1]:
        try:
            return way()
        except Exception as error:
            warn_rarely("Cannot keep a waiting job in its usual place, so trying another", error)
    return ways[-1]()


def park(runtime: Runtime, store: ParkingStore, outgoing: Outgoing) -> None:
    # A write that hangs may still happen, beside the copy that the next store takes. A ping that hangs is harmless.
    store.ping()
    store.park(outgoing.described(runtime), outgoing.wait)
    if outgoing.wait < LONGEST_POLL and (wake := runtime.wakers.get(store)):
        wake()
    drop_if_revoked(runtime, outgoing.envelope)


def drop_if_revoked(runtime: Runtime, envelope: Envelope) -> None:
    """For a job that has just been parked. A revoke, or an erasure, that came while it was out found nothing."""
    try:
        header, revoked = envelope.header(), revocations.counter(envelope.task_id)
        if revocations.is_notice(header) or not runtime.counters:
            return
        if found := runtime.counters.present([revoked, *tombstones.marks_of(envelope)]):
            for store, job in revocations.claim_parked(
                runtime, envelope.task_id, "" if revoked in found else header.job
            ):
                drop(runtime, store, job, is_erased=found != {revoked})
    except Exception as error:
        warn_rarely("Cannot check for revocations; the dispatcher will", error)


def drop(runtime: Runtime, store: ParkingStore, job: Parked, is_erased: bool = False) -> None:
    """End a leased job as Celery ends a revoked one. A worker gets the notice, since only it may open the message."""
    try:
        envelope = runtime.codec.load(job.message)
        revocations.end(runtime, envelope)
        send(runtime, notice_for(tombstones.emptied(envelope) if is_erased else envelope))
    except UnreadableMessage as error:
        if isinstance(error, NewerFormat) and not is_erased:  # a dispatcher that can open it will end it
            store.release([job], 0)
            return
    store.remove([job])
    if runtime.redis_guards:
        runtime.redis_guards.withdraw(job)
    logger.info("%s[%s]: cancelled while it waited", job.task_name, job.task_id)


def notice_for(envelope: Envelope) -> Outgoing:
    """The message with which a worker tells a job's result, its chord and the signals that it is revoked."""
    # The first release takes this for a failure to report, and so does not run the body either.
    report = Report(error=ErrorText("celery.exceptions.TaskRevokedError", "revoked"), is_revoked=True)
    header = envelope.header().but(work=ResultToReport(report=report), not_before=None, batch=None)
    return Outgoing(envelope.with_headers(header, expires=None), 0, "cancelled")


def _hop(runtime: Runtime, outgoing: Outgoing) -> None:
    envelope = outgoing.envelope
    if outgoing.wait > _HOP:
        envelope = envelope.with_headers(envelope.header().but(not_before=outgoing.due))
    runtime.publisher.publish(envelope, min(outgoing.wait, _HOP))
