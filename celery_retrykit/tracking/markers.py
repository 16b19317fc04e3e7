"""A marker is a count that retrykit keeps on a server, and in the database too. They differ if one forgets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from celery_retrykit.capture import digest
from celery_retrykit.outages.permissions import Permission
from celery_retrykit.runtime import Runtime

MARKER_FORMAT = 1
BROKER, REDIS = "broker", "redis"
_RAISE = """
local count = tonumber(redis.call('GET', KEYS[1]))
if (count and count < tonumber(ARGV[1])) or (not count and ARGV[2] == '1') then
  redis.call('SET', KEYS[1], ARGV[1])
end
"""


@dataclass(frozen=True)
class Reading:
    #: None if the marker is gone.
    count: int | None
    run_id: str = ""


class Marker(ABC):
    #: It can fall by this much though its server has lost nothing.
    slack = 0

    def __init__(self, runtime: Runtime, role: str, place: str) -> None:
        self.runtime, self.role, self.place = runtime, role, place
        self._reading = Permission(f"read the marker on the {role}")
        self._writing = Permission(f"write the marker on the {role}")

    @abstractmethod
    def read(self, token: str) -> Reading | None:
        """None if the server does not say."""

    @abstractmethod
    def write(self, token: str, count: int, is_new: bool) -> bool:
        """False if the server refuses. Only a new marker is created, so that no write hides a loss."""


class RedisMarker(Marker):
    def __init__(self, runtime: Runtime, role: str, url: str) -> None:
        super().__init__(runtime, role, digest(url, runtime.prefix))
        assert runtime.redis
        self.client, self._raise = runtime.redis, runtime.redis.register_script(_RAISE)
        self._info = Permission("ask Redis when it has restarted")

    def read(self, token: str) -> Reading | None:
        return self._reading.use(lambda: self._read(token))

    def write(self, token: str, count: int, is_new: bool) -> bool:
        return bool(self._writing.use(lambda: self._raise([self._key(token)], [count, int(is_new)]) is None))

    def _read(self, token: str) -> Reading:
        count = self.client.get(self._key(token))
        info = self._info.use(lambda: self.client.info("server")) or {}
        return Reading(None if count is None else int(count), str(info.get("run_id", "")))

    def _key(self, token: str) -> str:
        return f"{self.runtime.prefix}:marker:{MARKER_FORMAT}:{token}"


class BrokerMarker(Marker):
    """On a broker that does not have retrykit's keys."""

    slack = 15  # of two writes at about the same time, the lower count may come last

    def read(self, token: str) -> Reading | None:
        broker, name = self.runtime.broker, self._name(token)
        found = self._reading.use(lambda: self.runtime.publisher.ask(lambda on: broker.read_marker(on, name)))
        return None if found is None else Reading(int(found) if found else None)

    def write(self, token: str, count: int, is_new: bool) -> bool:
        broker, name = self.runtime.broker, self._name(token)
        ask = self.runtime.publisher.ask
        return bool(
            self._writing.use(lambda: ask(lambda on: broker.write_marker(on, name, str(count), is_new)))
        )

    def _name(self, token: str) -> str:
        return f"retrykit.marker.{MARKER_FORMAT}.{token}"


def markers_of(runtime: Runtime) -> list[Marker]:
    """The broker's comes first."""
    addresses, url = " ".join(runtime.broker.addresses), runtime.settings.REDIS_URL
    if runtime.redis and not url:
        return [RedisMarker(runtime, BROKER, addresses)]
    markers: list[Marker] = [BrokerMarker(runtime, BROKER, digest(addresses))]
    return (
        [*markers, RedisMarker(runtime, REDIS, url.rpartition("@")[2].partition("?")[0])] if url else markers
    )
