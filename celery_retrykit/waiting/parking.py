"""Parking a job: keeping its message in a store, and out of the broker and the workers, until its wait is over."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from uuid import uuid4

from celery_retrykit.capture import digest
from celery_retrykit.jobs import tracking
from celery_retrykit.jobs.describing import describe
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header, task_digest
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.index import SHORTEST_PREFIX, About, facet, id_facet, spellings
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.text import one_line
from celery_retrykit.waiting.cancelling import drop_if_revoked

#: An idle dispatcher looks at each store at least this often. It is told of a job that is due sooner.
LONGEST_POLL = 0.5


def must_park(runtime: Runtime, envelope: Envelope, seconds: float) -> bool:
    # A temporary queue goes away with its worker, and whatever waits in it.
    is_temporary = envelope.route.kind == "temporary"
    return seconds > 0 and (is_temporary or is_too_long_for_a_worker(runtime, seconds))


def is_too_long_for_a_worker(runtime: Runtime, seconds: float) -> bool:
    return seconds > runtime.settings.PARK_AFTER or not runtime.publisher.eta_is_safe(seconds)


def park_anywhere(runtime: Runtime, envelope: Envelope, wait: Wait) -> None:
    """In the first store that takes it. Raises if none does."""
    first_that_works([partial(park, runtime, store, envelope, wait) for store in runtime.parking])


def first_that_works(ways: Sequence[Callable[[], None]]) -> None:
    """Whatever goes wrong with one way, the next is tried, since the job must be kept somewhere."""
    for way in ways[:-1]:
        try:
            return way()
        except Exception as error:
            report_failure("Cannot park a job in its usual store, so another is tried", error)
    return ways[-1]()


def park(runtime: Runtime, store: ParkingStore, envelope: Envelope, wait: Wait) -> None:
    # A write that hangs may still happen, beside the copy that the next store takes. A ping that hangs is harmless.
    store.ping()
    store.park(parked := to_parked(runtime, envelope, wait), wait.seconds_left)
    tracking.note_parked(runtime, envelope, wait, parked.key)
    if wait.seconds_left < LONGEST_POLL and (wake := runtime.wakers.get(store)):
        wake()
    drop_if_revoked(runtime, envelope)


def to_parked(runtime: Runtime, envelope: Envelope, wait: Wait, is_indexed: bool = True) -> Parked:
    """A message that only a worker may open is indexed later, by a worker."""
    is_indexed = is_indexed and (runtime.is_worker or envelope.is_safe_to_open)
    return Parked(
        wait.due,
        wait.kind,
        wait.held_by,
        key=parking_key(envelope.header()),
        task_id=one_line(envelope.task_id, 255),
        task_name=one_line(envelope.task_name, 255),
        lane=digest(envelope.route.queue)[:8],
        message=runtime.codec.dump(envelope),
        since=time.time(),
        unsent_since=max(time.time(), wait.due) if wait.kind == WaitKind.UNSENT else None,
        about=describe_parked(runtime, envelope, wait.kind) if is_indexed else None,
    )


def describe_parked(runtime: Runtime, envelope: Envelope, kind: WaitKind) -> About:
    """A parking store has no columns to filter by, so each filter has a term."""
    last = envelope.header().history[-1:]
    error = "".join(f"{each.error_type.rpartition('.')[2]} {each.message}" for each in last)
    about, task_id = describe(runtime, envelope, error), envelope.task_id
    facets = (
        facet("task", envelope.task_name),
        facet("state", kind.state),
        spellings(facet("part", about.part), runtime.scope.keyring)[0],
    )
    ids = (id_facet(task_id), id_facet(task_id[:SHORTEST_PREFIX]))
    return replace(about, terms=(*about.terms, *facets, *ids))


def parking_key(header: Header) -> str:
    """Copies of a job merge under it. One that may be dropped as a duplicate must not replace the real one."""
    is_apart = header.may_be_duplicate or header.hold_receipt
    return f"{header.task}.{uuid4().hex if is_apart else header.job}.{header.generation}"


def parking_key_of(row: Row) -> str:
    return f"{task_digest(row.task_id)}.{row.job_id}.{row.generation}"
