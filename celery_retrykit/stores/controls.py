"""A few small records by which a running system is steered: pauses, overrides, and what dispatchers have announced."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import TypeAdapter

from celery_retrykit.stores.redis_client import Client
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
    #: Whose it is. It is set when the record is first stored.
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
    """Without those of a later format, which are left to the processes that can open them."""
    records = ((revision, json.loads(data)) for kind, _, revision, data in found if kind == cls.kind)
    validate = _adapter(cls).validate_python
    return [
        validate(fields | {"revision": revision})
        for revision, fields in records
        if fields["v"] <= CONTROL_FORMAT
    ]


@dataclass(frozen=True, kw_only=True)
class _Turn(Record):
    kind = "turn"
    until: float


class Controls:
    def __init__(self, store: ControlStore, scope: Scope) -> None:
        self.store, self.scope = store, scope

    def read(self, kinds: Sequence[str]) -> list[Stored]:
        """Decrypted, and without those of other environments."""
        found = (
            (kind, id_, revision, json.loads(data)) for kind, id_, revision, data in self.store.read(kinds)
        )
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
        """As it is stored now. None if someone else has changed it since it was read."""
        record = record if record.revision else record.but(environment=self.scope.environment)
        fields = _adapter(type(record)).dump_python(record, mode="json", exclude={"revision"})
        data = json.dumps({"v": CONTROL_FORMAT, **changed(fields, PRIVATE, self.scope.keyring.seal)})
        is_saved = self.store.write(record.kind, self._name(record), record.revision, data)
        return record.but(revision=record.revision + 1) if is_saved else None

    def delete(self, record: Record) -> bool:
        return self.store.write(record.kind, self._name(record), record.revision, None)

    def _name(self, record: Record) -> str:
        return record.id + self.scope.suffix * bool(record.environment)

    def take_turn(self, name: str, seconds: float) -> "Turn | None":
        """Of all the dispatchers, one gets it, until that many seconds are over."""
        last = self.get(_Turn, name) or _Turn(id=name, until=0)
        taken = last.until <= time.time() and self.save(last.but(until=time.time() + seconds))
        return Turn(self, taken) if taken else None

    def forget_turn(self, name: str) -> None:
        if last := self.get(_Turn, name):
            self.delete(last)


class Turn:
    def __init__(self, controls: Controls, record: _Turn) -> None:
        self._controls, self._record = controls, record

    def last_for(self, seconds: float) -> bool:
        """From now on. False if it has run out, and another has it."""
        saved = self._controls.save(self._record.but(until=time.time() + seconds))
        self._record = saved or self._record
        return saved is not None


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
