"""What every guard is: a permit that a job asks for before an attempt, and gives back after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from secrets import token_hex
from typing import Any, ClassVar, Generic, TypeVar

from celery_retrykit.guards.leases import keeper
from celery_retrykit.guards.script import Answer, GuardState, Hold, Step, guard_id
from celery_retrykit.log import warn_rarely
from celery_retrykit.policy.guards import GuardSpec
from celery_retrykit.text import one_line

Spec = TypeVar("Spec", bound=GuardSpec)

#: Given the guard that refuses a job, and the time on Redis's clock, says how to keep the job, if at all.
HowToHold = Callable[["Guard[Any]", float], Hold | None]


@dataclass(slots=True)
class Requester:
    """The job that asks for permits."""

    listeners: Sequence[object]
    #: The key under which the job would be parked. An inline call has none.
    parking_key: str | None = None
    #: Sends on the jobs that a guard has just woken.
    hurry: Callable[[tuple[str, ...]], None] = lambda _: None
    #: If it has been held: the time at which it was first refused, which is its place among the held jobs.
    place: float | None = None
    #: The key under which a guard has woken it. A copy of a message is parked under a new one each time.
    woken_as: str | None = None
    #: The seconds for which it can wait where it is.
    may_wait: float = 0.0
    #: Empty in a project that has no tenants.
    tenant: str = ""
    #: Names the job's permits.
    holder: str = field(default_factory=partial(token_hex, 16))


@dataclass(frozen=True, slots=True)
class Refusal:
    guard: "Guard[Any]"
    #: The guard has parked the job, and will wake it.
    held: bool = False
    #: The guard gave no answer that lets the job pass, and is to be asked again.
    outage: bool = False
    #: The guard was asked to park the job, and may have. This receipt will tell.
    receipt: str | None = None


@dataclass(frozen=True, slots=True)
class AlreadyDone:
    """Another job has done this one's work. Its result is empty if that had no encoding."""

    result: bytes


@dataclass(frozen=True, slots=True)
class AttemptEnd:
    """How the attempt went."""

    #: None for an attempt that says nothing about the dependency.
    failed: bool | None = None
    #: For a success: gives the result in its stored form.
    result: Callable[[], bytes] | None = None
    #: If the attempt's work is not final yet, runs a function once it is: for a durable call, at its caller's commit.
    when_final: Callable[[Callable[[], Any]], None] | None = None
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
    #: Its key names a piece of work, and the same key names another in each tenant.
    is_per_tenant: ClassVar[bool] = False
    #: The job has its permit, and is to wait for so many seconds before it starts.
    turn_in = 0.0
    #: The guard has answered the job, and so has taken back whatever it had reserved for it.
    has_answered = False

    def __init__(
        self,
        state: GuardState,
        spec: Spec,
        requester: Requester,
        name: str,
        key: str | None,
        show: Callable[[str], str],
    ) -> None:
        self.state, self.spec, self.requester = state, spec, requester
        self.id = guard_id(self.kind, name, key, state.scope.suffix)
        self.name, self._key, self._show = one_line(name, 140), key, show
        self._renewal: Callable[[], object] | None = None

    @cached_property
    def shown_key(self) -> str | None:
        return self._key and self._show(self._key)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + ("" if self.shown_key is None else f"[{self.shown_key}]")

    @classmethod
    def key_for(cls, value: object, task_id: str | None) -> object:
        """The guard's key, given what the spec's `key` found in the job's arguments."""
        return value

    def parameters(self) -> dict[str, Any]:
        """What each call of the script is told of the spec."""
        raise NotImplementedError

    def enter(self, first: bool, can_hold: bool) -> Step | None:
        """The step that asks for the permit. An inline call cannot be held."""
        job = self.requester
        return self.step(
            "admit", holder=job.holder, job=job.parking_key, woken_as=job.woken_as, place=job.place
        )

    def admitted(self, answer: Answer) -> AlreadyDone | None:
        """Take note of the script's consent."""
        return None

    def is_still_its_turn(self) -> bool:
        """Asked after `turn_in`."""
        return True

    def leave(self, end: AttemptEnd) -> Step | None:
        """The step that gives the permit back, if the job has one."""
        return None

    def allows_inline_retry(self, wait: float) -> bool:
        return True

    def inline_error(self) -> Exception | None:
        """What an inline call that this guard has stopped raises, in place of its own last error."""
        return None

    def step(self, op: str, **arguments: Any) -> Step:
        return Step(self.state, op, self.id, self.parameters() | arguments)

    def heard(self, step: Step, answer: Answer) -> None:
        """Called with the answer to each of its steps."""
        self.has_answered = True
        if answer.woken:
            self.requester.hurry(answer.woken)

    def missed(self, step: Step, error: Exception) -> None:
        """Redis was not there for a step. A lease is ended when it is back."""
        if step.op == "release":
            keeper.owe(partial(self.take, step))
        else:
            warn_rarely(f"Cannot reach Redis, so each {self.kind} lets jobs pass", error)

    def take(self, step: Step) -> Answer:
        (answer,) = self.state.take([step])
        self.heard(step, answer)
        return answer

    def take_if_up(self, step: Step) -> Answer | None:
        try:
            return self.take(step)
        except Exception as error:
            self.missed(step, error)
            return None

    def start_renewing(self) -> None:
        self._renewal = lambda: self.take(self.step("renew", holder=self.requester.holder))
        keeper.keep(self._renewal)

    def stop_renewing(self) -> bool:
        """False if there was no lease to renew."""
        renewal, self._renewal = self._renewal, None
        if renewal:
            keeper.drop(renewal)
        return renewal is not None

    def release(self, **arguments: Any) -> Step:
        return self.step("release", holder=self.requester.holder, **arguments)
