"""The list of live dispatchers. Each worker has one, and so has the `dispatch` command."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from celery_retrykit.stores.redis.client import LUA_NOW, Client
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.worker_status import WorkerStatus, dump_status, load_statuses

DISPATCHERS_FORMAT = 1


class Dispatcher(NamedTuple):
    name: str
    #: A digest of the names of the tasks that it knows.
    tasks: str
    is_worker: bool


class Dispatchers(Protocol):
    """Each environment has its own list. All times are by the store's clock."""

    def renew(
        self,
        dispatcher: Dispatcher,
        queues: Sequence[str],
        seconds: float,
        status: WorkerStatus | None = None,
    ) -> None:
        """Keep it on the list for so long. If it is not on the list, or has expired, it goes to the end."""

    def live(self) -> list[Dispatcher]:
        """The one that has been listed the longest comes first."""

    def queues(self) -> set[str]:
        """Those that a live worker reads."""

    def workers(self) -> list[WorkerStatus]: ...

    def remove(self, name: str) -> None: ...


# A field's value is "<listed since> <expires> <JSON>", and for a worker a second line with its status.
# A full Redis lets a script write once it has removed something.
_RENEW = f"""{LUA_NOW}
local since, all = num(now), redis.call('HGETALL', KEYS[1])
for i = 1, #all, 2 do
  local listed, expires = string.match(all[i + 1], '^(%S+) (%S+)')
  if tonumber(expires) <= now then redis.call('HDEL', KEYS[1], all[i])
  elseif all[i] == ARGV[1] then since = listed end
end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], since .. ' ' .. num(now + ARGV[2]) .. ' ' .. ARGV[3])
redis.call('EXPIRE', KEYS[1], 3600)
"""
# The election reads the list often, so it leaves the statuses on the server.
_READ = f"""{LUA_NOW}
local all = redis.call('HVALS', KEYS[1])
for i = 1, ARGV[1] == 'brief' and #all or 0 do all[i] = string.match(all[i], '^[^\\n]*') end
return {{num(now), all}}
"""


class RedisDispatchers:
    def __init__(self, client: Client, prefix: str, scope: Scope) -> None:
        self.client, self.key = client, f"{prefix}:dispatchers:{DISPATCHERS_FORMAT}{scope.suffix}"
        self._renew, self._read = map(client.register_script, (_RENEW, _READ))

    def renew(
        self,
        dispatcher: Dispatcher,
        queues: Sequence[str],
        seconds: float,
        status: WorkerStatus | None = None,
    ) -> None:
        lines = [[dispatcher, queues], *([dump_status(status)] if status else [])]
        self._renew([self.key], [dispatcher.name, seconds, "\n".join(map(json.dumps, lines))])

    def live(self) -> list[Dispatcher]:
        return [Dispatcher(*fields) for fields, _ in map(json.loads, self._entries("brief"))]

    def queues(self) -> set[str]:
        return {queue for _, queues in map(json.loads, self._entries("brief")) for queue in queues}

    def workers(self) -> list[WorkerStatus]:
        lines = (entry.partition(b"\n")[2] for entry in self._entries("whole"))
        return load_statuses([json.loads(line) for line in lines if line])

    def remove(self, name: str) -> None:
        self.client.hdel(self.key, name)

    def _entries(self, form: str) -> list[bytes]:
        now, values = self._read([self.key], [form])
        entries = sorted(value.split(b" ", 2) for value in values)
        return [data for _, expires, data in entries if float(expires) > float(now)]
