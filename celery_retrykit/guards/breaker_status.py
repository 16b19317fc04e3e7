"""The breakers in Redis, as people see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from celery_retrykit.guards.script import Script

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


def statuses(script: Script) -> Iterator[BreakerStatus]:
    """The breakers that have had a failure or been forced, and have not been forgotten yet."""
    start = 0
    while ids := [id_.decode() for id_ in script.client.zrevrange(script.index, start, start + _PAGE - 1)]:
        pipeline = script.client.pipeline(transaction=False)
        for id_ in ids:
            data, queue, _ = script.keys_of(id_)
            pipeline.hgetall(data).zcard(queue)
        replies = pipeline.execute()
        for id_, fields, held in zip(ids, replies[::2], replies[1::2], strict=True):
            if fields:
                yield _status(id_, {name.decode(): value.decode() for name, value in fields.items()}, held)
        start += _PAGE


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
