"""What is said to the guards' state, and what it answers. In Redis, many steps take one round trip."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Any, NamedTuple, Protocol

from redis import RedisError

from celery_retrykit.capture import digest
from celery_retrykit.messages.envelope import MissingKey
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis.parking import RedisParking
from celery_retrykit.stores.scope import Scope
from celery_retrykit.text import SEALED, explained

GUARD_FORMAT = 1

#: A running job renews its permits well within this many seconds; a dead one loses them after it.
LEASE = 8.0
#: A receipt stays only if its hold's answer was lost. It must outlast the job's wait in its queue.
_RECEIPT_TTL = 7 * 86400


@dataclass(frozen=True, slots=True)
class Hold:
    """How to keep a job that a guard refuses."""

    parked: Parked
    #: The seconds until its deadline.
    wait: float
    #: Names the key that says whether Redis has parked the job, for when its answer is lost.
    receipt: str = field(default_factory=partial(token_hex, 16))


class Answer(NamedTuple):
    #: "ok", "refused" or "held"; for idempotency, also "done".
    word: str
    #: The time, for a refusal. Otherwise the guard's own.
    detail: bytes = b""
    #: The keys of the parked jobs that this step woke.
    woken: tuple[str, ...] = ()
    #: A breaker's old and new state, if this step changed it.
    change: tuple[str, str] | None = None

    @property
    def goes_on(self) -> bool:
        return self.word in ("ok", "probe")


class Step(NamedTuple):
    """One operation on one guard."""

    state: "GuardState"
    op: str
    id: str
    arguments: dict[str, Any]
    hold: Hold | None = None


def guard_id(kind: str, name: str, key: str | None, suffix: str = "") -> str:
    """`suffix` is the environment's."""
    return f"{kind}:{digest(name) if key is None else digest(name, key)}{suffix}"


class GuardState(Protocol):
    """Where one kind of guard keeps its state: in Redis, or in this process."""

    scope: Scope

    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer: ...

    def take(self, steps: Sequence[Step]) -> list[Answer]:
        """Of any kinds that keep their state in the same place. The last answer is the first that does not go on."""


class Script:
    """One kind's state in Redis. `run` is the script of all kinds."""

    def __init__(self, run: Callable[..., bytes], kind: str, parking: RedisParking, prefix: str) -> None:
        self.run, self.kind = run, kind
        self.client, self.parking, self.scope = parking.client, parking, parking.scope
        self.prefix = f"{prefix}:guard:{GUARD_FORMAT}"
        self.timers, self.index = f"{self.prefix}:timers", f"{self.prefix}:breakers"
        self.by_state, self.entries = f"{self.index}:by-state", f"{self.index}:entries"
        self.known = f"{self.index}:keys"
        shared = (*parking.redis_keys, self.timers, self.index, self.by_state, self.entries, self.known)
        self._shared = [key.encode() for key in shared]

    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer:
        return self.take([Step(self, op, id_, arguments, hold)])[0]

    def take(self, steps: Sequence[Step]) -> list[Answer]:
        keys: list[str | bytes] = [*self._shared]
        asked, message, receipts = [], b"", []
        for step in steps:
            script = step.state
            assert isinstance(script, Script)
            asked.append(told := self._told(script.kind, step))
            keys += self.keys_of(step.id)
            if "unnamed" in told:
                keys += self.keys_of(told["unnamed"])
            if step.hold:
                message, receipts = step.hold.parked.message, [self._receipt_key(step.hold.receipt)]
        reply = self.run([*keys, *receipts], [json.dumps(asked), message])
        answers = [self._answer(*each) for each in json.loads(reply)]
        if receipts and answers[0].word == "held":
            with suppress(RedisError, OSError):  # the job is held all the same, and the receipt expires
                self.client.delete(*receipts)
        return answers

    def call_off(self, receipt: str) -> bool:
        """For a hold whose answer was lost. False if it was made; otherwise it now never will be."""
        key = self._receipt_key(receipt)
        self.client.set(key, "called off", nx=True, ex=_RECEIPT_TTL)
        return bool(self.client.get(key) != b"parked")

    def _receipt_key(self, receipt: str) -> str:
        return f"{self.prefix}:receipt:{receipt}"

    def _told(self, kind: str, step: Step) -> dict[str, str]:
        """All as text, since Lua would write a large number with an exponent."""
        told = {"kind": kind, "op": step.op, "id": step.id, "lease": LEASE, **step.arguments}
        if hold := step.hold:
            job = hold.parked
            assert job.held_by
            told |= {"label": self.parking.label_of(job), "about": self.parking.about_of(job)}
            told |= {"wait": hold.wait, "place": job.held_by.place, "receipt_ttl": _RECEIPT_TTL}
        if keyring := self.scope.keyring:
            key, result = step.arguments.get("key"), step.arguments.get("result")
            told |= {
                "key": key and keyring.seal(key, True),
                "result": result and keyring.seal(result.decode()),
            }
        if (suffix := self.scope.suffix) and step.id.endswith(suffix) and step.op not in ("tick", "recheck"):
            told["unnamed"] = step.id.removesuffix(suffix)
        return {
            name: value.decode() if isinstance(value, bytes) else str(value)
            for name, value in told.items()
            if value is not None
        }

    def _answer(
        self, word: str, detail: str = "", woken: Sequence[str] = (), change: Sequence[str] = ()
    ) -> Answer:
        if word == "done" and (detail := self.scope.keyring.open(detail)).startswith(SEALED):
            raise MissingKey(f"The result of the first job is {explained(detail)[1:-1]}.")
        return Answer(word, detail.encode(), tuple(woken), (change[0], change[1]) if change else None)

    def keys_of(self, id_: str) -> list[str]:
        """Its hash and its leases."""
        return [key := f"{self.prefix}:{id_}", f"{key}:leases"]
