"""What is said to the guards' state, and what it answers. In Redis, many steps take one round trip."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from celery_retrykit.capture import digest
from celery_retrykit.messages.envelope import MissingKey
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis_parking import RedisParking
from celery_retrykit.stores.scope import Scope
from celery_retrykit.text import SEALED, explained

GUARD_FORMAT = 1

#: A running job renews its permits well within this many seconds; a dead one loses them after it.
LEASE = 8.0


@dataclass(frozen=True, slots=True)
class Hold:
    """How to keep a job that a guard refuses."""

    parked: Parked
    #: The seconds until its deadline.
    wait: float
    #: Its place in the queue: the time at which it was first refused.
    ticket: float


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

    def __init__(
        self, run: Callable[..., bytes], kind: str, parking: RedisParking, prefix: str, timers: str
    ) -> None:
        self.run, self.kind = run, kind
        self.client, self.parking, self.scope = parking.client, parking, parking.scope
        self.prefix = f"{prefix}:guard:{GUARD_FORMAT}"
        self.timers, self.index = f"{self.prefix}:{timers}", f"{self.prefix}:breakers"
        self.by_state, self.entries = f"{self.index}:by-state", f"{self.index}:entries"
        self.known = f"{self.index}:keys"
        self._shared = [
            key.encode() for key in (*parking.redis_keys, self.index, self.by_state, self.entries, self.known)
        ]

    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer:
        return self.take([Step(self, op, id_, arguments, hold)])[0]

    def take(self, steps: Sequence[Step]) -> list[Answer]:
        keys: list[str | bytes] = [*self._shared]
        asked, message = [], b""
        for step in steps:
            script = step.state
            assert isinstance(script, Script)
            asked.append(told := self._told(script.kind, step))
            keys += (script.timers, *self.keys_of(step.id))
            if "unnamed" in told:
                keys += self.keys_of(told["unnamed"])
            if step.hold:
                message = step.hold.parked.message
        return [self._answer(*each) for each in json.loads(self.run(keys, [json.dumps(asked), message]))]

    def _told(self, kind: str, step: Step) -> dict[str, str]:
        """All as text, since Lua would write a large number with an exponent."""
        told = {"kind": kind, "op": step.op, "id": step.id, "lease": LEASE, **step.arguments}
        if hold := step.hold:
            told |= {
                "label": self.parking.label_of(hold.parked, step.id),
                "about": self.parking.about_of(hold.parked),
            }
            told |= {"wait": hold.wait, "ticket": hold.ticket}
        if keyring := self.scope.keyring:
            key, result = step.arguments.get("key"), step.arguments.get("result")
            told |= {
                "key": key and keyring.seal(key, True),
                "result": result and keyring.seal(result.decode()),
            }
        if (suffix := self.scope.suffix) and step.id.endswith(suffix) and step.op != "tick":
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
        """Its hash, its queue and its leases."""
        return [key := f"{self.prefix}:{id_}", f"{key}:queue", f"{key}:leases"]
