"""What every guard is: a permit that a job asks for before an attempt, and gives back after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar
from uuid import uuid4

from celery_retrykit.guards.leases import Step, keeper
from celery_retrykit.guards.script import Answer, GuardState, Hold, guard_id
from celery_retrykit.log import warn_rarely
from celery_retrykit.policy.guards import GuardSpec
from celery_retrykit.text import one_line

Spec = TypeVar("Spec", bound=GuardSpec)

#: Given the guard that refuses a job, and the time on Redis's clock, says how to keep the job, if at all.
HowToHold = Callable[["Guard[Any]", float], Hold | None]


@dataclass(slots=True)
class Applicant:
    """The job that asks for permits."""

    listeners: Sequence[object]
    #: The key under which the job would be parked. An inline call has none.
    parking_key: str | None = None
    #: Sends on the jobs that a guard has just woken.
    hurry: Callable[[tuple[str, ...]], None] = lambda _: None
    #: Its place in the guards' queues, if it has been held.
    ticket: float | None = None
    #: The seconds for which it can wait where it is.
    may_wait: float = 0.0
    #: Names the job's permits.
    holder: str = field(default_factory=lambda: uuid4().hex)


@dataclass(frozen=True, slots=True)
class Refusal:
    guard: "Guard[Any]"
    #: The guard has parked the job, and will wake it.
    held: bool = False
    #: The guard could not be asked, and is one that must be.
    outage: bool = False


@dataclass(frozen=True, slots=True)
class AlreadyDone:
    """Another job has done this one's work. Its result is empty if that had no encoding."""

    result: bytes


@dataclass(frozen=True, slots=True)
class Departure:
    """How the attempt went."""

    #: None for an attempt that says nothing about the dependency.
    failed: bool | None = None
    #: For a success: gives the result in its stored form.
    result: Callable[[], bytes] | None = None
    #: Runs a function once the attempt's work is final, which for a durable call is its caller's commit.
    when_final: Callable[[Callable[[], None]], None] = lambda action: action()
    #: The seconds that a server has asked for with Retry-After, or zero for a 429 without one.
    slow_down: float | None = None


class Guard(Generic[Spec]):
    """One guard of a policy, for one name and key, as one job meets it."""

    #: The policy's field.
    kind: ClassVar[str]
    lua: ClassVar[str]
    #: Makes the guard's state in a process that has no Redis. None if it cannot work there.
    local_state: ClassVar[Callable[[], GuardState] | None] = None
    #: While Redis is down, jobs pass this guard rather than wait for it.
    fails_open: ClassVar[bool] = False
    #: It also limits the inline retries inside the job.
    is_shared: ClassVar[bool] = False
    #: It does more than make a job wait, so it also applies where waits are skipped.
    applies_eagerly: ClassVar[bool] = False
    #: The name of the set that has its timers.
    timers: ClassVar[str] = "timers"
    #: The job has its permit, and is to wait for so many seconds before it starts.
    turn_in = 0.0

    def __init__(
        self,
        state: GuardState,
        spec: Spec,
        applicant: Applicant,
        name: str,
        key: str | None,
        shown_key: str | None,
    ) -> None:
        self.state, self.spec, self.applicant = state, spec, applicant
        self.id = guard_id(self.kind, name, key, state.scope.suffix)
        self.name, self.shown_key = one_line(name, 140), shown_key
        self._renewal: Step | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + ("" if self.shown_key is None else f"[{self.shown_key}]")

    @classmethod
    def key_for(cls, value: object, task_id: str | None) -> object:
        """The guard's key, given what the spec's `key` found in the job's arguments."""
        return value

    def parameters(self) -> dict[str, Any]:
        """What each call of the script is told of the spec."""
        raise NotImplementedError

    def enter(self, first: bool, hold: HowToHold | None) -> Refusal | AlreadyDone | None:
        """Ask for the permit. `hold` is None for an inline call, which cannot be held."""
        try:
            answer = self._admit(None)
            if answer and answer.word == "refused" and hold and (how := hold(self, float(answer.detail))):
                answer = self._admit(how)  # only now is the message sent to Redis
        except Exception as error:
            warn_rarely(f"Cannot reach Redis, so jobs wait for their {self.kind} guard", error)
            return Refusal(self, outage=True)
        if answer is None:
            return None
        if answer.word in ("refused", "held"):
            return Refusal(self, held=answer.word == "held")
        return self.admitted(answer)

    def admitted(self, answer: Answer) -> AlreadyDone | None:
        """Take note of the script's consent."""
        return None

    def is_still_its_turn(self) -> bool:
        """Asked after `turn_in`."""
        return True

    def leave(self, departure: Departure) -> None:
        """Give the permit back, if the job has one."""

    def allows_inline_retry(self, wait: float) -> bool:
        return True

    def inline_error(self) -> Exception | None:
        """What an inline call that this guard has stopped raises, in place of its own last error."""
        return None

    def call(self, op: str, hold: Hold | None = None, **arguments: Any) -> Answer:
        answer = self.state.call(op, self.id, hold, **self.parameters(), **arguments)
        if answer.woken:
            self.applicant.hurry(answer.woken)
        return answer

    def call_if_up(self, op: str, hold: Hold | None = None, **arguments: Any) -> Answer | None:
        try:
            return self.call(op, hold, **arguments)
        except Exception as error:
            warn_rarely(f"Cannot reach Redis, so each {self.kind} lets jobs pass", error)
            return None

    def start_renewing(self) -> None:
        self._renewal = partial(self.call, "renew", holder=self.applicant.holder)
        keeper.keep(self._renewal)

    def stop_renewing(self) -> bool:
        """False if there was no lease to renew."""
        renewal, self._renewal = self._renewal, None
        if renewal:
            keeper.drop(renewal)
        return renewal is not None

    def release(self, **arguments: Any) -> None:
        """End the lease now or, if Redis is down, when it is back."""
        release = partial(self.call, "release", holder=self.applicant.holder, **arguments)
        try:
            release()
        except Exception:
            keeper.owe(release)

    def _admit(self, hold: Hold | None) -> Answer | None:
        call = self.call_if_up if self.fails_open else self.call
        return call("admit", hold, holder=self.applicant.holder, job=self.applicant.parking_key)
