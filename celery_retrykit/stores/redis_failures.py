"""The failure store in Redis, for projects without the Django app."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic import TypeAdapter

from celery_retrykit.stores.failures import Row, RowFilter
from celery_retrykit.stores.redis_client import Client

_ROW = TypeAdapter(Row)
_PAGE = 200

_SAVE = """
local row, by_time, outbox = KEYS[1], KEYS[2], KEYS[3]
local job_id, revision, data, failed_at, send_at, message = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6]
if (redis.call('HGET', row, 'revision') or '0') ~= revision then return 0 end
if message then redis.call('HSET', row, 'message', message) end
redis.call('HSET', row, 'row', data)
redis.call('HINCRBY', row, 'revision', 1)
redis.call('ZADD', by_time, failed_at, job_id)
if send_at == '' then redis.call('ZREM', outbox, job_id) else redis.call('ZADD', outbox, send_at, job_id) end
return 1
"""


class RedisFailures:
    """A hash for each row, with sorted sets of the rows by time and of those owed to the broker."""

    def __init__(self, client: Client, prefix: str) -> None:
        self.client = client
        self._row = f"{prefix}:failed:job:"
        self._by_time = f"{prefix}:failed:by-time"
        self._outbox = f"{prefix}:failed:outbox"
        self._save = client.register_script(_SAVE)

    def get(self, job_id: str) -> Row | None:
        data = self.client.hget(self._row + job_id, "row")
        return _ROW.validate_json(data) if data else None

    def message(self, job_id: str) -> bytes:
        return bytes(self.client.hget(self._row + job_id, "message"))

    def save(self, row: Row, message: bytes | None = None) -> bool:
        data = _ROW.dump_json(replace(row, revision=row.revision + 1))
        send_at = "" if row.send_at is None else row.send_at
        args = [row.job_id, row.revision, data, row.failed_at.timestamp(), send_at]
        keys = [self._row + row.job_id, self._by_time, self._outbox]
        return bool(self._save(keys, args if message is None else [*args, message]))

    def find(self, where: RowFilter) -> Iterator[Row]:
        newest = where.failed_before.timestamp() if where.failed_before else "+inf"
        oldest = where.failed_after.timestamp() if where.failed_after else "-inf"
        job_ids = self.client.zrevrangebyscore(self._by_time, newest, oldest)
        for start in range(0, len(job_ids), _PAGE):
            pipeline = self.client.pipeline(transaction=False)
            for job_id in job_ids[start : start + _PAGE]:
                pipeline.hget(self._row + job_id.decode(), "row")
            yield from filter(where.admits, map(_ROW.validate_json, filter(None, pipeline.execute())))

    def unsent(self, now: float, limit: int) -> list[str]:
        return [job_id.decode() for job_id in self.client.zrangebyscore(self._outbox, "-inf", now, 0, limit)]

    def after_commit(self, action: Callable[[], object]) -> None:
        action()
