"""The failure store in Redis, for projects without the Django app."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from pydantic import TypeAdapter

from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.redis_client import Client

_ROW = TypeAdapter(Row)
_PAGE = 200

_SAVE = """
local row, by_time, outbox = KEYS[1], KEYS[2], KEYS[3]
local job_id, revision, data, failed_at, changed_at, status_set, send_at, message = unpack(ARGV)
if (redis.call('HGET', row, 'revision') or '0') ~= revision then return 0 end
if message then redis.call('HSET', row, 'message', message) end
redis.call('HSET', row, 'row', data)
redis.call('HINCRBY', row, 'revision', 1)
redis.call('ZADD', by_time, failed_at, job_id)
for i = 3, #KEYS do redis.call('ZREM', KEYS[i], job_id) end
if send_at ~= '' then
  redis.call('ZADD', outbox, send_at, job_id)
else
  redis.call('ZADD', status_set, changed_at, job_id)
end
return 1
"""
_PRUNE = """
local status_set, by_time, before, limit, row = KEYS[1], KEYS[2], unpack(ARGV)
local job_ids = redis.call('ZRANGEBYSCORE', status_set, '-inf', '(' .. before, 'LIMIT', 0, limit)
for _, job_id in ipairs(job_ids) do
  redis.call('DEL', row .. job_id)
  redis.call('ZREM', status_set, job_id)
  redis.call('ZREM', by_time, job_id)
end
return #job_ids
"""


class RedisFailures:
    """A hash for each row. Sorted sets list all by time; each is also in the outbox, or under its status."""

    def __init__(self, client: Client, prefix: str) -> None:
        self.client = client
        self._row = f"{prefix}:failed:job:"
        self._by_time = f"{prefix}:failed:by-time"
        self._outbox = f"{prefix}:failed:outbox"
        self._by_status = {status.value: f"{prefix}:failed:status:{status}" for status in Status}
        self._save, self._prune = map(client.register_script, (_SAVE, _PRUNE))

    def get(self, job_id: str) -> Row | None:
        return self.get_many([job_id])[0]

    def get_many(self, job_ids: Sequence[str]) -> list[Row | None]:
        pipeline = self.client.pipeline(transaction=False)
        for job_id in job_ids:
            pipeline.hget(self._row + job_id, "row")
        return [_ROW.validate_json(data) if data else None for data in pipeline.execute()]

    def message(self, job_id: str) -> bytes:
        return bytes(self.client.hget(self._row + job_id, "message"))

    def save(self, row: Row, message: bytes | None = None) -> bool:
        data = _ROW.dump_json(replace(row, revision=row.revision + 1))
        times = row.failed_at.timestamp(), row.changed_at.timestamp()
        send_at = "" if row.send_at is None else row.send_at
        args = [row.job_id, row.revision, data, *times, self._by_status[row.status], send_at]
        keys = [self._row + row.job_id, self._by_time, self._outbox, *self._by_status.values()]
        return bool(self._save(keys, args if message is None else [*args, message]))

    def find(self, where: RowFilter) -> Iterator[Row]:
        newest = where.failed_before.timestamp() if where.failed_before else "+inf"
        oldest = where.failed_after.timestamp() if where.failed_after else "-inf"
        job_ids = [job_id.decode() for job_id in self.client.zrevrangebyscore(self._by_time, newest, oldest)]
        for start in range(0, len(job_ids), _PAGE):
            yield from (
                row for row in self.get_many(job_ids[start : start + _PAGE]) if row and where.admits(row)
            )

    def unsent(self, now: float, limit: int) -> list[str]:
        return [job_id.decode() for job_id in self.client.zrangebyscore(self._outbox, "-inf", now, 0, limit)]

    def prune(self, status: str, before: datetime, limit: int) -> int:
        return int(
            self._prune([self._by_status[status], self._by_time], [before.timestamp(), limit, self._row])
        )

    def after_commit(self, action: Callable[[], object]) -> None:
        action()
