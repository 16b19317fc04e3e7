"""A job's message, exactly as it arrived: its bytes, headers and route."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from typing import Any

from celery.utils.saferepr import saferepr
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization

from celery_retrykit.messages.header import HEADER, Header, task_digest
from celery_retrykit.messages.routes import Route

PROPERTIES = (
    "correlation_id",
    "reply_to",
    "priority",
    "delivery_mode",
    "message_id",
    "timestamp",
    "type",
    "app_id",
    "MessageGroupId",  # of SQS; but not its MessageDeduplicationId, for which it would drop the retry
)
#: Goes before the task's name in a message that must not run the body, for a worker that would not know that.
WORK_PREFIX = "retrykit:"
#: tenant-schemas-celery runs a job in the schema that this header names.
SCHEMA_HEADER = "_schema_name"
# What a broker adds on the way, and would be wrong on a new message.
_TRANSIT_HEADERS = (
    "redelivered",
    "x-death",
    "x-first-death",
    "x-last-death",
    "x-delivery-count",
    "x-acquired-count",
)
# Decoding these cannot run code.
_SAFE_CONTENT = ("application/json", "application/x-msgpack")


class UnreadableMessage(ValueError):
    """A stored message cannot be opened here."""


class UnopenedMessage(UnreadableMessage):
    """Decoding it could run code, so only a worker does."""


class NewerFormat(UnreadableMessage):
    """A later release stored this, and one of its processes has to handle it."""


class MissingKey(NewerFormat):
    """It is encrypted, and a process that has the key has to handle it."""


@dataclass(frozen=True, slots=True)
class Envelope:
    body: bytes = field(repr=False)
    content_type: str
    content_encoding: str
    headers: dict[str, Any] = field(repr=False)
    properties: dict[str, Any]
    route: Route
    #: How to compress `body` when it is sent.
    compression: str | None = None

    @classmethod
    def arrived(
        cls,
        body: bytes | str | None,
        content_type: str | None,
        content_encoding: str | None,
        headers: Mapping[str, Any],
        properties: Mapping[str, Any],
        route: Route,
        decompressed: bool = True,
    ) -> "Envelope":
        kept = {key: value for key, value in headers.items() if not key.startswith(_TRANSIT_HEADERS)}
        if isinstance(name := kept.get("task"), str):
            kept["task"] = name.removeprefix(WORK_PREFIX)
        return cls(
            body.encode(content_encoding or "utf-8") if isinstance(body, str) else bytes(body or b""),
            content_type or "application/data",
            content_encoding or "binary",
            kept,
            {key: properties[key] for key in PROPERTIES if properties.get(key) is not None},
            route,
            kept.pop("compression", None) if decompressed else None,
        )

    @property
    def task_id(self) -> str:
        return str(self.headers.get("id") or "")

    @property
    def task_name(self) -> str:
        return str(self.headers.get("task") or "")

    @property
    def attempt(self) -> int:
        """The number of the attempt that this message is for, from 1."""
        with suppress(TypeError, ValueError):
            return max(int(self.headers.get("retries") or 0), 0) + 1
        return 1

    @property
    def tenant(self) -> str:
        return tenant_of(self.headers)

    @property
    def is_safe_to_open(self) -> bool:
        return self.content_type in _SAFE_CONTENT

    def header(self) -> Header:
        return Header.read(self.headers.get(HEADER), self.task_id, self._checksum)

    def _checksum(self) -> int:
        """A task that replaces itself keeps its id, and may keep its arguments."""
        origin = ascii((self.task_name, self.headers.get("replaced_task_nesting") or 0, len(self.body)))
        return zlib.crc32(self.body[:4096], zlib.crc32(origin.encode()))

    @property
    def name_on_the_wire(self) -> str:
        header = self.header() if '"is_plain"' in str(self.headers.get(HEADER)) else None
        return WORK_PREFIX + self.task_name if header and header.is_plain and header.work else self.task_name

    def time_in(self, header: str, zone: tzinfo = UTC) -> float | None:
        """The header "eta" or "expires", in seconds since the epoch."""
        moment = self.headers.get(header)
        return seconds_of(moment, zone) if moment else None

    def with_headers(self, header: Header | None = None, /, **headers: Any) -> "Envelope":
        if header:
            headers[HEADER] = header.dump()
        return replace(self, headers={**self.headers, **headers})

    def renamed(self, task_id: str) -> "Envelope":
        """The same job under another task id."""
        envelope = self.with_headers(self.header().but(task=task_digest(task_id)), id=task_id)
        if self.headers.get("root_id") == self.task_id:
            envelope.headers["root_id"] = task_id
        return replace(envelope, properties={**self.properties, "correlation_id": task_id})

    def payload(self, trusted: bool = False) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
        """A fresh copy of the arguments, keyword arguments and workflow.

        `trusted` is for a process that has decoded this message already; no other opens a pickle.
        """
        if not (trusted or self.is_safe_to_open):
            raise UnopenedMessage(f"A message of type {self.content_type} is opened only by a worker.")
        try:
            data = serialization.loads(
                self.body, self.content_type, self.content_encoding, accept=[self.content_type]
            )
            if isinstance(data, dict):  # Celery's message protocol 1
                embed = {key: data.get(key) for key in ("callbacks", "errbacks", "chord")}
                data = data.get("args", ()), data.get("kwargs", {}), embed
            args, kwargs, embed = data
            return list(args), dict(kwargs), dict(embed or {})
        except Exception as error:
            raise UnreadableMessage(
                f"The message's body cannot be decoded ({type(error).__name__})."
            ) from error

    def with_workflow(self, **entries: Any) -> "Envelope":
        """For a worker: the same message with more in the third part of its body."""
        args, kwargs, embed = self.payload(trusted=True)
        serializer = serialization.registry.type_to_name[self.content_type]
        return replace(self, body=encode((args, kwargs, embed | entries), serializer)[2])

    def with_arguments(
        self,
        args: Sequence[Any] | None,
        kwargs: Mapping[str, Any] | None,
        trusted: bool = False,
        serializer: str | None = None,
    ) -> "Envelope":
        """The same job with other arguments; None keeps those that it has."""
        old_args, old_kwargs, embed = self.payload(trusted)
        args = old_args if args is None else list(args)
        kwargs = old_kwargs if kwargs is None else dict(kwargs)
        headers = dict(self.headers)
        # A repr that differs from Celery's own is a mask that the sender chose, so it is kept.
        if headers.get("argsrepr") in (saferepr(old_args), saferepr(tuple(old_args))):
            headers["argsrepr"] = saferepr(tuple(args), 1024)
        if headers.get("kwargsrepr") == saferepr(old_kwargs):
            headers["kwargsrepr"] = saferepr(kwargs, 1024)
        serializer = serializer or serialization.registry.type_to_name[self.content_type]
        content_type, encoding, body = encode((args, kwargs, embed), serializer)
        return replace(self, body=body, content_type=content_type, content_encoding=encoding, headers=headers)


def tenant_of(headers: Mapping[str, Any]) -> str:
    """The tenant's schema name. It is empty for a job that belongs to no tenant."""
    schema = str(headers.get(SCHEMA_HEADER) or "")
    return "" if schema == "public" else schema


def seconds_of(moment: object, zone: tzinfo) -> float:
    return float(maybe_make_aware(maybe_iso8601(moment), zone).timestamp())


def encode(value: object, serializer: str) -> tuple[str, str, bytes]:
    content_type, encoding, data = serialization.dumps(value, serializer)
    return content_type, encoding, data.encode(encoding) if isinstance(data, str) else data
