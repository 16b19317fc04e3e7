"""The breakers in Redis, as people see them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from celery_retrykit.guards.script import Script
from celery_retrykit.policy.durations import from_now
from celery_retrykit.stores.redis.parked_search import starting_with
from celery_retrykit.stores.scope import Scope
from celery_retrykit.text import count_of

STATES = ("open", "half_open", "closed")
_PAGE = 200


@dataclass(frozen=True)
class BreakerStatus:
    name: str
    key: str | None
    #: "closed", "open" or "half_open".
    state: str
    #: Opened by a person, and so until a person closes it.
    forced: bool
    #: Of the latest calls, which number `calls`.
    failure_rate: float
    calls: int
    held: int
    since: datetime | None
    id: str
    forced_by: str = ""
    #: It belongs to another environment on the same Redis, and holds no job of this one.
    is_foreign: bool = False
    #: While it is half-open: how many probes decide, and how those that have reported went.
    probes: int = 0
    probes_succeeded: int = 0
    probes_failed: int = 0
    #: While it is open by itself: when it lets a probe through.
    until: datetime | None = None

    @property
    def progress(self) -> str:
        """In words, what it goes by in its state."""
        if self.forced:
            return f"Forced{f' by {self.forced_by}' if self.forced_by else ''}, until someone closes it"
        if self.state == "half_open":
            failed = f", and {self.probes_failed} failed" if self.probes_failed else ""
            return f"{self.probes_succeeded} of {count_of(self.probes, 'probe')} succeeded{failed}"
        rate = (
            f"{self.failure_rate:.0%} of {count_of(self.calls, 'call')} failed"
            if self.calls
            else "No calls yet"
        )
        if self.until is None:
            return rate
        now = datetime.now(UTC)
        return f"{rate}; " + (
            "its next job is a probe" if self.until <= now else f"probes {from_now(self.until, now)}"
        )


class BreakerList:
    """The breakers that have had a failure or been forced, and have not been forgotten yet."""

    def __init__(self, script: Script) -> None:
        self.script, self.client = script, script.client

    def all(self) -> Iterator[BreakerStatus]:
        start = 0
        while ids := self.client.zrevrange(self.script.index, start, start + _PAGE - 1):
            yield from self.load([id_.decode() for id_ in ids])
            start += _PAGE

    def first(self, limit: int) -> list[BreakerStatus]:
        """The open ones, then the half-open, then the closed."""
        self._tidy()
        entries: list[bytes] = []
        for state in STATES:
            entries += self.client.zrangebylex(
                self.script.by_state, *_starting(state), 0, limit - len(entries)
            )
        return self.load([entry.decode().rpartition("\n")[2] for entry in entries])

    def counts(self, names: Iterable[str] = ()) -> dict[tuple[str | None, str], int]:
        """How many there are in each state: for each of these names, and in all under None."""
        self._tidy()
        wanted = [(name, state) for name in (None, *names) for state in STATES]
        pipeline = self.client.pipeline(transaction=False)
        for name, state in wanted:
            pipeline.zlexcount(
                self.script.by_state, *_starting(state if name is None else f"{state}\n{name}")
            )
        return dict(zip(wanted, pipeline.execute(), strict=True))

    def known_keys(self) -> dict[str, list[str]]:
        """By name, the keys that have had a call lately, failed or not."""
        found: dict[str, list[str]] = {}
        for entry in self.client.zrevrange(self.script.known, 0, -1):
            name, _, key = self._open(entry).partition("\n")
            found.setdefault(name, []).append(key)
        return found

    def load(self, ids: Sequence[str]) -> list[BreakerStatus]:
        pipeline, holds = self.client.pipeline(transaction=False), self.script.parking.key_of["holds"]
        for id_ in ids:
            pipeline.hgetall(self.script.keys_of(id_)[0]).zlexcount(holds, *starting_with(f"{id_} "))
        replies = pipeline.execute()
        return [
            _status(
                id_,
                {name.decode(): self._open(value) for name, value in fields.items()},
                held,
                self.script.scope,
            )
            for id_, fields, held in zip(ids, replies[::2], replies[1::2], strict=True)
            if fields
        ]

    def rewrite_keys(self, change: Callable[[str, str], str | None]) -> None:
        """Of those that are listed, and of the known keys. `change` takes a name and a key; None leaves that alone."""
        seal = partial(self.script.scope.keyring.seal, is_alike=True)
        for status in self.all():
            if status.key and (new := change(status.name, status.key)):
                self.client.hset(self.script.keys_of(status.id)[0], "key", seal(new))
        for entry, at in self.client.zrange(self.script.known, 0, -1, withscores=True):
            name, _, key = self._open(entry).partition("\n")
            if new := change(name, key):
                self.client.zrem(self.script.known, entry)
                self.client.zadd(self.script.known, {f"{name}\n{seal(new)}": at})

    def _open(self, stored: bytes) -> str:
        return self.script.scope.keyring.open(stored.decode())

    def _tidy(self) -> None:
        """Forget what has expired. Version 0.1 kept no list by state, so its breakers are added to that once."""
        script, client = self.script, self.client
        while script.call("forget", "").word == "more":
            pass
        if client.zcard(script.index) > client.hlen(script.entries):
            for id_ in set(client.zrange(script.index, 0, -1)) - set(client.hkeys(script.entries)):
                script.call("list", id_.decode())


def _starting(prefix: str) -> tuple[str, str]:
    return f"[{prefix}\n", f"({prefix}\v"


def _status(id_: str, fields: dict[str, str], held: int, scope: Scope) -> BreakerStatus:
    window, is_open = fields.get("window", ""), fields.get("state") == "open" and "forced" not in fields
    return BreakerStatus(
        name=fields.get("name", ""),
        key=fields.get("key"),
        state=fields.get("state", "closed"),
        forced="forced" in fields,
        failure_rate=window.count("1") / max(len(window), 1),
        calls=len(window),
        held=held,
        since=datetime.fromtimestamp(float(fields["since"]), UTC) if "since" in fields else None,
        id=id_,
        is_foreign=id_.count(":") > 1 and not (scope.suffix and id_.endswith(scope.suffix)),
        forced_by=fields.get("by", "") if "forced" in fields else "",
        probes=int(fields.get("probes", 1)),
        probes_succeeded=fields.get("probed", "").count("0"),
        probes_failed=fields.get("probed", "").count("1"),
        until=datetime.fromtimestamp(float(fields["until"]), UTC) if is_open and "until" in fields else None,
    )
