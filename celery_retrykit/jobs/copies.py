"""Whether the broker may have more than one copy of a message, and the key that its copies share."""

import zlib
from collections.abc import Sequence
from enum import Enum, auto

from celery_retrykit.capture import digest
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import SentByDispatcher


class SentBy(Enum):
    CELERY = auto()
    #: There is a second copy only if a dispatcher has sent the job as well.
    THE_OUTBOX = auto()
    #: As a retry, or after a wait in a store. Nobody can tell whether that happened twice.
    RETRYKIT = auto()


def sent_by(header: Header) -> SentBy:
    has_waited = (
        header.held_since or header.pause or header.not_before or header.eta or header.may_be_duplicate
    )
    if header.started or header.generation or header.marks or has_waited:
        return SentBy.RETRYKIT
    return SentBy.THE_OUTBOX if header.is_outboxed else SentBy.CELERY


def key_of_copies(envelope: Envelope, header: Header) -> str:
    """The same for every copy of one message, parked or not. It is part of the stored format of a start mark."""
    # A task that replaces itself keeps its id, and may keep its arguments.
    origin = (
        str(envelope.headers.get(name) or "") for name in ("task", "parent_id", "replaced_task_nesting")
    )
    return digest(key_by_content(envelope, header), *origin, str(header.marks))


def key_by_content(envelope: Envelope, header: Header) -> str:
    """This alone was the key of a mark in version 0.2."""
    job = header.job if header.started or header.generation or header.is_outboxed else None
    steps = (job, header.generation, header.held_since, header.not_before)
    progress = str(steps) if any(steps) else ""
    eta = envelope.headers.get("eta") if sent_by(header) is SentBy.CELERY else header.eta
    body = envelope.body
    what = f"{envelope.attempt} {eta} {progress} {len(body)} {zlib.crc32(body)} {envelope.route.queue}"
    return f"once:{digest(envelope.task_id, what)}"


def note_sent_by_dispatcher(runtime: Runtime, task_ids: Sequence[str]) -> None:
    """Before a dispatcher sends jobs from the outbox, since their senders may have published them after all."""
    try:
        runtime.facts.note(*map(SentByDispatcher, task_ids))
    except Exception as error:
        warn_rarely("Cannot note that a job from the outbox may be sent twice", error)


def outboxed_with_copies(runtime: Runtime, task_ids: Sequence[str]) -> set[str]:
    """Those that a dispatcher has sent or may send. The outbox is read first, since a job is noted before it leaves."""
    if not (task_ids and runtime.database):
        return set(task_ids)
    unsent = runtime.database.outbox.unsent_among(task_ids)
    return unsent | {sent.subject for sent in runtime.facts.known(map(SentByDispatcher, task_ids))}
