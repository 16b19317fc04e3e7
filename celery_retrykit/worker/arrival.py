"""What the worker's main process tells a child about a message."""

import zlib
from dataclasses import dataclass
from typing import Any

from celery_retrykit.capture import digest
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.routes import route_to

#: The key in a request's properties under which it travels.
ARRIVAL = "retrykit_arrival"


@dataclass(slots=True)
class Arrival:
    envelope: Envelope
    redelivered: bool
    main_pid: int
    #: The main process sends events, or has a Request class of the user's.
    reads_tracebacks: bool
    #: The `retrykit` header as it came, which is the same at each delivery.
    raw_header: str
    #: For a run that must not be repeated: the key of its start mark, and the number of this worker.
    mark: str | None = None
    owner: int = 0
    #: retrykit has sent this message, and may have sent it twice.
    is_resent: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain values, which take a fraction of the time that pickling the objects would."""
        envelope, route = self.envelope, self.envelope.route
        content = (
            envelope.body,
            envelope.content_type,
            envelope.content_encoding,
            envelope.headers,
            envelope.properties,
        )
        rest = (
            self.redelivered,
            self.main_pid,
            self.reads_tracebacks,
            self.raw_header,
            self.mark,
            self.owner,
            self.is_resent,
        )
        return _rebuild, (content, (route.queue, route.kind), envelope.compression, rest)

    def counter(self, kind: str) -> str:
        envelope = self.envelope
        return f"{kind}:{digest(envelope.task_id, self.raw_header, str(envelope.body[:4096]), envelope.route.queue)}"


def _rebuild(content: Any, route: tuple[str, str], compression: str | None, rest: Any) -> Arrival:
    body, content_type, encoding, headers, properties = content
    return Arrival(
        Envelope(body, content_type, encoding, headers, properties, route_to(*route), compression), *rest
    )


def mark_of(envelope: Envelope, header: Header | None) -> tuple[str, bool]:
    """A key that every copy of one message has, parked or not, and whether retrykit has sent this copy."""
    eta, progress, is_resent = envelope.headers.get("eta"), "", False
    if header:
        job = header.job if header.started or header.generation or header.is_outboxed else None
        if any(steps := (job, header.generation, header.held_since, header.not_before)):
            progress = str(steps)
        if is_resent := bool(progress or header.eta or header.is_doubtful):
            eta = header.eta
    body = envelope.body
    what = f"{envelope.attempt} {eta} {progress} {len(body)} {zlib.crc32(body)} {envelope.route.queue}"
    return f"once:{digest(envelope.task_id, what)}", is_resent
