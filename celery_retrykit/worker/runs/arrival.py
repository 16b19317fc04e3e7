"""What the worker's main process tells a child about a message."""

from dataclasses import dataclass
from typing import Any

from celery_retrykit.capture import digest
from celery_retrykit.messages.envelope import Envelope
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
    at: float
    #: For a run that must not be repeated: what tells this delivery from any other, and the name of this worker.
    token: str = ""
    worker: str = ""
    #: The sequence number that it came with, if it may have been taken for lost.
    sequence_to_check: int = 0
    #: The key of its start mark, once that is written.
    mark: str = ""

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
            self.at,
            self.token,
            self.worker,
            self.sequence_to_check,
        )
        return _rebuild, (content, (route.queue, route.kind), envelope.compression, rest)

    def digest(self) -> str:
        """The same at each delivery of this message."""
        envelope = self.envelope
        return digest(envelope.task_id, self.raw_header, str(envelope.body[:4096]), envelope.route.queue)


def _rebuild(content: Any, route: tuple[str, str], compression: str | None, rest: Any) -> Arrival:
    body, content_type, encoding, headers, properties = content
    return Arrival(
        Envelope(body, content_type, encoding, headers, properties, route_to(*route), compression), *rest
    )
