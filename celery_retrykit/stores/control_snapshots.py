"""A copy of the pauses and overrides, for a worker that cannot reach the database that has them."""

import json
from typing import NamedTuple, Self

from celery_retrykit.stores.controls import Stored
from celery_retrykit.stores.redis.client import Client

SNAPSHOT_FORMAT = 1


class ControlSnapshot(NamedTuple):
    #: When they were read from the database.
    at: float
    #: The records as the database has them, so whatever is encrypted stays encrypted.
    records: list[Stored]

    def dump(self) -> str:
        return json.dumps({"v": SNAPSHOT_FORMAT, **self._asdict()})

    @classmethod
    def load(cls, text: str | bytes) -> Self | None:
        """Returns None for a snapshot of a later format."""
        fields = json.loads(text)
        if fields["v"] > SNAPSHOT_FORMAT:
            return None
        return cls(fields["at"], [tuple(record) for record in fields["records"]])


class RedisControlSnapshot:
    """The key exists only while there is a pause or an override."""

    def __init__(self, client: Client, prefix: str, suffix: str) -> None:
        self.client, self.key = client, f"{prefix}:orders{suffix}"

    def read(self) -> ControlSnapshot | None:
        return ControlSnapshot.load(text) if (text := self.client.get(self.key)) else None

    def write(self, copy: ControlSnapshot) -> None:
        if copy.records:
            self.client.set(self.key, copy.dump())
        else:
            self.client.delete(self.key)
