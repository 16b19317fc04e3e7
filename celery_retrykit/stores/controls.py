"""A few small records by which a running system is steered: pauses, overrides, and what dispatchers have announced."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import TypeAdapter

from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.sealing import changed

CONTROL_FORMAT = 1
#: The fields, in any kind of record, that may quote a job.
PRIVATE = frozenset({"key", "part", "waits_for", "subject", "title", "detail", "reason"})


@dataclass(frozen=True, kw_only=True)
class Record:
    kind: ClassVar[str]
    #: At most 64 characters of ASCII.
    id: str
    #: Zero for one that is not stored.
    revision: int = 0
    #: The environment that it belongs to. This is set when the record is first stored.
    environment: str = ""

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)


R = TypeVar("R", bound=Record)
#: A record's kind, its id, its revision and its JSON.
Stored = tuple[str, str, int, str]


class ControlStore(Protocol):
    def read(self, kinds: Sequence[str]) -> list[Stored]: ...

    def write(self, kind: str, id_: str, revision: int, data: str | None) -> bool:
        """Store the next revision, or with None delete the record, if the stored one is still `revision`."""


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parse(cls: type[R], found: Sequence[Stored]) -> list[R]:
    """The records of this kind. Those of a later format are left to the processes that can open them."""
    records = ((revision, json.loads(data)) for kind, _, revision, data in found if kind == cls.kind)
    validate = _adapter(cls).validate_python
    return [
        validate(fields | {"revision": revision})
        for revision, fields in records
        if fields["v"] <= CONTROL_FORMAT
    ]


class Controls:
    def __init__(self, store: ControlStore, scope: Scope) -> None:
        self.store, self.scope = store, scope

    def read(self, kinds: Sequence[str]) -> list[Stored]:
        return self.opened(self.store.read(kinds))

    def opened(self, stored: Sequence[Stored]) -> list[Stored]:
        """Decrypt the records, and leave out those of other environments."""
        found = ((kind, id_, revision, json.loads(data)) for kind, id_, revision, data in stored)
        return [
            (kind, id_, revision, json.dumps(changed(fields, PRIVATE, self.scope.keyring.open)))
            for kind, id_, revision, fields in found
            if not self.scope.is_foreign(fields.get("environment"))
        ]

    def all(self, cls: type[R]) -> list[R]:
        return parse(cls, self.read([cls.kind]))

    def get(self, cls: type[R], id_: str) -> R | None:
        return next((record for record in self.all(cls) if record.id == id_), None)

    def save(self, record: R) -> R | None:
        """Store the record, and return it with its new revision. Returns None if it has changed since it was read."""
        record = record if record.revision else record.but(environment=self.scope.environment)
        fields = _adapter(type(record)).dump_python(record, mode="json", exclude={"revision"})
        data = json.dumps({"v": CONTROL_FORMAT, **changed(fields, PRIVATE, self.scope.keyring.seal)})
        is_saved = self.store.write(record.kind, self._name(record), record.revision, data)
        return record.but(revision=record.revision + 1) if is_saved else None

    def delete(self, record: Record) -> bool:
        return self.store.write(record.kind, self._name(record), record.revision, None)

    def _name(self, record: Record) -> str:
        return record.id + self.scope.suffix if record.environment else record.id


_WRITE = """
local id, revision, data = unpack(ARGV)
if (string.match(redis.call('HGET', KEYS[1], id) or '', '^%d+') or '0') ~= revision then return 0 end
if not data then return redis.call('HDEL', KEYS[1], id) end
redis.call('HSET', KEYS[1], id, string.format('%d ', revision + 1) .. data)
return 1
"""


class RedisControls:
    """A hash for each kind."""

    def __init__(self, client: Client, prefix: str) -> None:
        self.client, self.prefix, self._write = client, f"{prefix}:controls:", client.register_script(_WRITE)

    def read(self, kinds: Sequence[str]) -> list[Stored]:
        pipeline = self.client.pipeline(transaction=False)
        for kind in kinds:
            pipeline.hgetall(self.prefix + kind)
        return [
            (kind, id_.decode(), int(revision), data)
            for kind, records in zip(kinds, pipeline.execute(), strict=True)
            for id_, value in sorted(records.items())
            for revision, _, data in [value.decode().partition(" ")]
        ]

    def write(self, kind: str, id_: str, revision: int, data: str | None) -> bool:
        return bool(self._write([self.prefix + kind], [id_, revision, *filter(None, [data])]))
