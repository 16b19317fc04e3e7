"""The breakers in Redis, as people see them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from celery_retrykit.guards.script import Script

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
        filed = {id_: state for state, _, id_ in (entry.decode().split("\n") for entry in entries)}
        found = self.load(list(filed))
        for id_ in filed.keys() - {status.id for status in found if status.state == filed[status.id]}:
            self.script.call("list", id_)  # the first release has changed it, and keeps no list by state
        return found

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

    def load(self, ids: Sequence[str]) -> list[BreakerStatus]:
        pipeline = self.client.pipeline(transaction=False)
        for id_ in ids:
            data, queue, _ = self.script.keys_of(id_)
            pipeline.hgetall(data).zcard(queue)
        replies = pipeline.execute()
        return [
            _status(id_, {name.decode(): value.decode() for name, value in fields.items()}, held)
            for id_, fields, held in zip(ids, replies[::2], replies[1::2], strict=True)
            if fields
        ]

    def _tidy(self) -> None:
        """Forget what has expired, and list by state whatever the first release has added or dropped."""
        script, client = self.script, self.client
        while script.call("forget", "").word == "more":
            pass
        if client.zcard(script.index) != client.hlen(script.entries):
            for id_ in set(client.zrange(script.index, 0, -1)) ^ set(client.hkeys(script.entries)):
                script.call("list", id_.decode())


def _starting(prefix: str) -> tuple[str, str]:
    return f"[{prefix}\n", f"({prefix}\v"


def _status(id_: str, fields: dict[str, str], held: int) -> BreakerStatus:
    window = fields.get("window", "")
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
    )
