"""Sending a job on to its next run: by way of the broker, or of a parking store."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from celery_retrykit.jobs import revocations
from celery_retrykit.jobs.envelope import Envelope
from celery_retrykit.jobs.header import Header
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.log import warn_rarely
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.text import one_line

#: The longest wait on an ETA when a long wait cannot be parked.
_HOP = 30.0


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message that must be kept somewhere before the one that it replaces is acknowledged."""

    envelope: Envelope
    due: float
    why: str = "retry"

    @property
    def wait(self) -> float:
        return max(0.0, self.due - time.time())

    def parked(self) -> Parked:
        envelope = self.envelope
        return Parked(
            key=parking_key(envelope.header()),
            task_id=one_line(envelope.task_id, 255),
            task_name=one_line(envelope.task_name, 255),
            why=self.why,
            message=envelope.to_bytes(),
        )


def parking_key(header: Header) -> str:
    return f"{header.task}.{header.job}.{header.generation}"


def must_park(kit: Kit, wait: float) -> bool:
    return wait > 0 and (wait > kit.settings.PARK_AFTER or not kit.publisher.eta_is_safe(wait))


def send(kit: Kit, outgoing: Outgoing) -> None:
    """Keep the message in the best place that will take it. Raises if none does."""
    parking = [partial(park, kit, store, outgoing) for store in kit.parking]
    if must_park(kit, outgoing.wait):
        first_that_works([*parking, partial(_hop, kit, outgoing)])
    else:
        first_that_works([partial(kit.publisher.publish, outgoing.envelope, outgoing.wait), *parking])


def first_that_works(ways: list[Callable[[], None]] | list[partial[None]]) -> None:
    for way in ways[:-1]:
        try:
            return way()
        except Exception as error:
            warn_rarely("Cannot keep a waiting job in its usual place, so trying another", error)
    return ways[-1]()


def park(kit: Kit, store: ParkingStore, outgoing: Outgoing) -> None:
    store.park(outgoing.parked(), outgoing.wait)
    try:
        # A revoke that came while the job was running found nothing to cancel.
        if revocations.revoked(kit, [outgoing.envelope.task_id]):
            revocations.cancel_parked(kit, outgoing.envelope.task_id)
    except Exception as error:
        warn_rarely("Cannot check for revocations; the dispatcher will", error)


def _hop(kit: Kit, outgoing: Outgoing) -> None:
    envelope = outgoing.envelope
    if outgoing.wait > _HOP:
        envelope = envelope.with_headers(envelope.header().but(not_before=outgoing.due))
    kit.publisher.publish(envelope, min(outgoing.wait, _HOP))
