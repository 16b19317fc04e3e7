"""retrykit's own record of a chord: what has been done about it, and what each member has returned."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

from celery_retrykit.capture import digest
from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.text import SEALED

CHORD_FORMAT = 1
PAGE = 200


class UnreadableRecord(ValueError):
    """A later release has stored it, or it is encrypted with a key that is not here."""


def _fields(text: str | bytes) -> dict[str, Any]:
    if isinstance(text, str) and text.startswith(SEALED):
        raise UnreadableRecord("A member's result is encrypted with a key that is not in ENCRYPTION_KEYS.")
    fields: dict[str, Any] = json.loads(text)
    if (version := fields.pop("v")) > CHORD_FORMAT:
        raise UnreadableRecord(f"A chord was stored in format {version}. Upgrade retrykit to open it.")
    return fields


@dataclass(frozen=True, slots=True, kw_only=True)
class Chord:
    group_id: str
    #: How often it has been saved.
    revision: int = 0
    #: From its stamp. A frozen chord can be sent again under the same id.
    sent_at: float = 0.0
    #: How many members it has, if that is known. `added` counts those from `add_to_chord`.
    size: int | None = None
    added: int = 0
    #: The members' task ids, where Celery joins their results by those.
    layout: list[Any] | None = None
    #: The first step of its body.
    task_name: str
    task_id: str
    #: A member has failed or has been requeued, so Celery's own count is no longer right.
    is_troubled: bool = False
    #: The body has been failed with a ChordError, and its errbacks have been called.
    is_reported: bool = False
    #: The member that has taken on the sending of the body.
    sender: str = ""
    #: When the sending, or the failing, of the body was last taken on.
    claimed_at: float = 0.0
    is_sent: bool = False
    #: Why it cannot finish. Its body then has a row.
    obstacle: str = ""
    #: When the leader is to look at it, how many members had returned at its last look, and since when.
    due: float
    returned: int = 0
    idle_since: float

    @property
    def members(self) -> int | None:
        return None if self.size is None else self.size + self.added

    def dump(self) -> str:
        return json.dumps({"v": CHORD_FORMAT, **asdict(self)})

    @classmethod
    def load(cls, text: str | bytes) -> Self:
        return cls(**_fields(text))


class Part(NamedTuple):
    """What one member has returned."""

    position: int | None
    task_id: str
    #: In its stored form. None if the member has failed, or its result has been erased.
    result: str | None = None
    #: The class of the error with which it has failed.
    error: str = ""
    #: For a member that is itself a chord: digests of the errbacks that were called as it failed.
    errbacks: tuple[str, ...] = ()

    def name(self, is_nested: bool) -> str:
        """A group inside a chord numbers its members anew, and only once they are sent."""
        return digest(self.task_id, "" if is_nested else str(self.position))

    def dump(self, keyring: Keyring) -> str:
        return keyring.seal(json.dumps({"v": CHORD_FORMAT, **self._asdict()}))

    @classmethod
    def load(cls, text: str, keyring: Keyring) -> Self:
        part = cls(**_fields(keyring.open(text)))
        return part._replace(errbacks=tuple(part.errbacks))


class ChordStore(Protocol):
    """Parts are texts under names. A success replaces whatever has its name, and a failure replaces nothing."""

    def get(self, group_id: str) -> Chord | None: ...

    def save(self, chord: Chord) -> bool:
        """Store it as the next revision, if the stored one is still `chord.revision`. Revision 0 is a new one."""

    def delete(self, chord: Chord) -> None:
        """With its parts, unless it has been saved since it was read."""

    def due(self, now: float) -> list[str]:
        """The group ids of a PAGE of this environment's chords whose `due` has come."""

    def with_parts(self) -> list[str]:
        """The group ids of at least those chords that have parts, in every environment."""

    def put(self, group_id: str, succeeded: Mapping[str, str], failed: Mapping[str, str]) -> None: ...

    def rewrite(self, group_id: str, name: str, old: str, new: str) -> None:
        """If the part is still as it was."""

    def has(self, group_id: str, name: str) -> bool: ...

    def count(self, group_id: str) -> tuple[int, int]:
        """The parts that succeeded, and those that failed."""

    def parts(self, group_id: str, succeeded: bool) -> dict[str, str]: ...

    def clear(self, group_id: str) -> None:
        """Delete its parts."""


def next_revision(chord: Chord) -> Chord:
    return replace(chord, revision=chord.revision + 1)


# Each script has these keys: the chord, its successes, its failures, the chords by `due`, and those with parts.
_IS_CURRENT = "if (redis.call('HGET', KEYS[1], 'revision') or '0') ~= ARGV[2] then return 0 end\n"
_SAVE = """
redis.call('HSET', KEYS[1], 'revision', ARGV[2] + 1, 'data', ARGV[3])
redis.call('ZADD', KEYS[4], ARGV[4], ARGV[1])
return 1
"""
_CLEAR = "redis.call('DEL', KEYS[2], KEYS[3]) redis.call('SREM', KEYS[5], ARGV[1])\n"
_DELETE = "redis.call('DEL', KEYS[1]) redis.call('ZREM', KEYS[4], ARGV[1])"
_PUT = """
redis.call('SADD', KEYS[5], ARGV[1])
for i = 2, #ARGV, 3 do
  if ARGV[i] == '1' then
    redis.call('HSET', KEYS[2], ARGV[i + 1], ARGV[i + 2])
    redis.call('HDEL', KEYS[3], ARGV[i + 1])
  elseif redis.call('HEXISTS', KEYS[2], ARGV[i + 1]) == 0 then
    redis.call('HSETNX', KEYS[3], ARGV[i + 1], ARGV[i + 2])
  end
end
"""
_REWRITE = """
for i = 2, 3 do
  if redis.call('HGET', KEYS[i], ARGV[1]) == ARGV[2] then redis.call('HSET', KEYS[i], ARGV[1], ARGV[3]) end
end
"""
_HAS = "return redis.call('HEXISTS', KEYS[2], ARGV[1]) + redis.call('HEXISTS', KEYS[3], ARGV[1])"
_COUNT = "return {redis.call('HLEN', KEYS[2]), redis.call('HLEN', KEYS[3])}"


class RedisChords:
    def __init__(self, client: Client, prefix: str, scope: Scope) -> None:
        self.client, self.prefix = client, f"{prefix}:chords"
        self._due, self._with_parts = f"{self.prefix}:due{scope.suffix}", f"{self.prefix}:open"
        self._save, self._delete = (
            client.register_script(_IS_CURRENT + script) for script in (_SAVE, _CLEAR + _DELETE)
        )
        self._put, self._rewrite, self._has, self._count, self._clear = map(
            client.register_script, (_PUT, _REWRITE, _HAS, _COUNT, _CLEAR)
        )

    def _keys(self, group_id: str) -> list[str]:
        key = f"{self.prefix}:{digest(group_id)}"
        return [key, f"{key}:succeeded", f"{key}:failed", self._due, self._with_parts]

    def get(self, group_id: str) -> Chord | None:
        text = self.client.hget(self._keys(group_id)[0], "data")
        return Chord.load(text) if text else None

    def save(self, chord: Chord) -> bool:
        values = [chord.group_id, chord.revision, next_revision(chord).dump(), chord.due]
        return bool(self._save(self._keys(chord.group_id), values))

    def delete(self, chord: Chord) -> None:
        self._delete(self._keys(chord.group_id), [chord.group_id, chord.revision])

    def due(self, now: float) -> list[str]:
        return [each.decode() for each in self.client.zrangebyscore(self._due, "-inf", now, 0, PAGE)]

    def with_parts(self) -> list[str]:
        return [each.decode() for each in self.client.smembers(self._with_parts)]

    def put(self, group_id: str, succeeded: Mapping[str, str], failed: Mapping[str, str]) -> None:
        parts = [(int(each is succeeded), *part) for each in (failed, succeeded) for part in each.items()]
        self._put(self._keys(group_id), [group_id, *(value for part in parts for value in part)])

    def rewrite(self, group_id: str, name: str, old: str, new: str) -> None:
        self._rewrite(self._keys(group_id), [name, old, new])

    def has(self, group_id: str, name: str) -> bool:
        return bool(self._has(self._keys(group_id), [name]))

    def count(self, group_id: str) -> tuple[int, int]:
        succeeded, failed = self._count(self._keys(group_id), [])
        return succeeded, failed

    def parts(self, group_id: str, succeeded: bool) -> dict[str, str]:
        found = self.client.hgetall(self._keys(group_id)[1 if succeeded else 2])
        return {name.decode(): text.decode() for name, text in found.items()}

    def clear(self, group_id: str) -> None:
        self._clear(self._keys(group_id), [group_id])
