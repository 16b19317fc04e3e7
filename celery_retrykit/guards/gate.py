"""One job's way through the guards of its policy, in every mode."""

import inspect
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from celery_retrykit.capture import digest
from celery_retrykit.guards.backends import Guard
from celery_retrykit.guards.leases import Step, keeper
from celery_retrykit.guards.script import Answer, Hold, guard_id
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.policy.context import RetryContext
from celery_retrykit.policy.guards import (
    GUARDS,
    BreakerSpec,
    BudgetSpec,
    ConcurrencySpec,
    GuardSpec,
    IdempotencySpec,
)
from celery_retrykit.policy.listeners import BreakerChange
from celery_retrykit.redaction import Redactor
from celery_retrykit.text import one_line

#: After Redis has failed, the guards that can do without it do not ask again for this long.
_REST = 1.0
_resting_until: dict[int, float] = {}


@dataclass(frozen=True, slots=True)
class Post:
    """One guard, for one name and key."""

    kind: str
    guard: Guard
    spec: GuardSpec
    id: str
    name: str
    #: The key as people may see it.
    key: str | None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + ("" if self.key is None else f"[{self.key}]")

    def call(self, op: str, hold: Hold | None = None, **arguments: Any) -> Answer:
        match self.spec:
            case BreakerSpec() as spec:
                arguments |= {"name": self.name, "key": self.key, "min_calls": spec.calls_needed}
                arguments |= {n: getattr(spec, n) for n in ("failure_rate", "window", "open_for", "probes")}
            case BudgetSpec() as spec:
                arguments |= {"ratio": spec.ratio, "floor": spec.min_per_second}
            case ConcurrencySpec() as spec:
                arguments["limit"] = spec.limit
            case IdempotencySpec() as spec:
                arguments["ttl_ms"] = math.ceil(spec.ttl * 1000)
        return self.guard.call(op, self.id, hold, **arguments)

    def ask(self, op: str, hold: Hold | None = None, **arguments: Any) -> Answer | None:
        """As `call`, for a guard that stands aside while Redis is down."""
        if _resting_until.get(id(self.guard), 0) > time.monotonic():
            return None
        try:
            return self.call(op, hold, **arguments)
        except Exception as error:
            _resting_until[id(self.guard)] = time.monotonic() + _REST
            warn_rarely(f"Cannot reach Redis, so each {self.kind} lets jobs pass", error)
            return None


@dataclass(frozen=True, slots=True)
class Refusal:
    post: Post
    #: The guard has parked the job, and will wake it.
    held: bool = False
    #: The guard could not be asked, and is one that must be.
    outage: bool = False


def posts_for(
    context: RetryContext,
    guards: Mapping[str, Guard],
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    redactor: Redactor,
) -> list[Post]:
    """The guards that this call has to pass. Raises whatever a `key` function does."""
    posts = []
    for kind in GUARDS:
        if (spec := getattr(context.policy, kind)) is None or kind not in guards:
            continue
        value = None
        if isinstance(spec.key, str):
            bound = signature.bind_partial(*args, **kwargs)
            bound.apply_defaults()
            value = bound.arguments[spec.key] if spec.key in signature.parameters else kwargs.get(spec.key)
        elif spec.key:
            value = spec.key(*args, **kwargs)
        if kind == "idempotency" and value in (
            None,
            "",
        ):  # jobs that lack a key are not each other's duplicates
            value = context.task_id
        key = shown = key_text(value)
        if key is not None:
            is_secret = isinstance(spec.key, str) and redactor.is_secret(spec.key)
            shown = (
                f"#{digest(key)[:8]}"
                if is_secret
                else one_line(context.mask(key) if context.mask else key, 100)
            )
        name = spec.name or context.task_name
        posts.append(Post(kind, guards[kind], spec, guard_id(kind, name, key), one_line(name, 140), shown))
    return posts


def key_text(value: object) -> str | None:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, sort_keys=True, default=str)
    return None if value is None else str(value)


class Gate:
    """`enter` before each attempt, and `leave` after it."""

    def __init__(
        self,
        posts: list[Post],
        listeners: tuple[object, ...],
        job: str | None = None,
        hurry: Callable[[tuple[str, ...]], None] = lambda _: None,
    ) -> None:
        """`job` is the key under which the job would be parked; `hurry` dispatches woken jobs at once."""
        self.posts, self.listeners, self.job, self.hurry = posts, listeners, job, hurry
        self.holder = uuid4().hex
        #: The result of the job that succeeded under this one's idempotency key.
        self.earlier_result: bytes | None = None
        #: How long the breaker stays open, as of the last `leave`.
        self.shut_for = 0.0
        self._passed: list[tuple[Post, Answer, Step | None]] = []

    def post(self, kind: str) -> Post | None:
        return next((post for post in self.posts if post.kind == kind), None)

    def enter(self, first: bool, hold: Callable[[Post, float], Hold | None] | None = None) -> Refusal | None:
        """Take a permit from every guard, or from none. `hold(post, now)` says how to keep a refused job."""
        for post in self.posts:
            if post.kind == "budget" and (first or hold is None):  # inline, it is asked before the wait
                if first:
                    post.ask("first")
                continue
            if refusal := self._pass(post, hold):
                self.leave()
                return refusal
            if self.earlier_result is not None:
                break
        return None

    def leave(self, failed: bool | None = None, result: bytes | None = None, keep_key: bool = False) -> None:
        """Give the permits back. `failed` is None for an attempt that says nothing about the dependency."""
        for entry in reversed(self._passed.copy()):
            post, admission, renew = entry
            if renew:
                keeper.drop(renew)
            if keep_key and post.kind == "idempotency":
                continue
            self._passed.remove(entry)
            if post.kind == "breaker":
                outcome = None if failed is None else str(int(failed))
                if answer := post.ask("report", holder=self.holder, epoch=admission.detail, outcome=outcome):
                    self.shut_for = float(self._follow(post, answer).detail)
            elif post.kind != "budget":
                release = partial(
                    post.call,
                    "release",
                    holder=self.holder,
                    result=result if post.kind == "idempotency" else None,
                )
                try:
                    self._follow(post, release())
                except Exception:
                    keeper.owe(release)

    def _pass(self, post: Post, hold: Callable[[Post, float], Hold | None] | None) -> Refusal | None:
        admit = post.ask if post.kind in ("breaker", "budget") else post.call
        try:
            answer = admit("admit", holder=self.holder, job=self.job)
            if answer and answer.word == "refused" and hold and (how := hold(post, float(answer.detail))):
                self._follow(post, answer)
                answer = admit("admit", how, holder=self.holder, job=self.job)
        except Exception as error:
            warn_rarely(f"Cannot reach Redis, so jobs wait for their {post.kind} guard", error)
            return Refusal(post, outage=True)
        if answer is None:
            return None
        self._follow(post, answer)
        if answer.word in ("refused", "held"):
            return Refusal(post, held=answer.word == "held")
        if answer.word == "done":
            self.earlier_result = answer.detail
            return None
        leased = answer.word == "probe" or post.kind in ("concurrency", "idempotency")
        renew = partial(post.call, "renew", holder=self.holder) if leased else None
        if renew:
            keeper.keep(renew)
        self._passed.append((post, answer, renew))
        return None

    def _follow(self, post: Post, answer: Answer) -> Answer:
        if answer.woken:
            self.hurry(answer.woken)
        if answer.change:
            announce_change(BreakerChange(post.name, post.key, *answer.change), self.listeners)
        return answer


def announce_change(change: BreakerChange, listeners: Sequence[object], by: str = "") -> None:
    which = change.name + ("" if change.key is None else f"[{change.key}]")
    logger.warning("Breaker %s: %s -> %s%s", which, change.old, change.new, by and f", forced by {by}")
    for listener in listeners:
        try:
            getattr(listener, "on_breaker_change", lambda _: None)(change)
        except Exception:
            logger.exception("%s.on_breaker_change raised", type(listener).__name__)
