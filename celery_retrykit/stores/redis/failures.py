"""The failure store in Redis, for projects without the Django app."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from pydantic import TypeAdapter

from celery_retrykit.stores.failures import Group, Row, RowFilter, Status, grouped, tallied
from celery_retrykit.stores.outlines import Tally
from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.scope import PLAIN, Scope

_ROW = TypeAdapter(Row)
_PAGE = 200

_SAVE = """
local row, by_time, by_id, outbox = unpack(KEYS)
local job_id, revision, data, failed_at, changed_at, status_set, send_at, entry = unpack(ARGV)
local message = ARGV[9]
if (redis.call('HGET', row, 'revision') or '0') ~= revision then return 0 end
if message then redis.call('HSET', row, 'message', message) end
redis.call('HSET', row, 'row', data)
redis.call('HINCRBY', row, 'revision', 1)
redis.call('ZADD', by_time, failed_at, job_id)
local old_entry = redis.call('HGET', row, 'entry')
if old_entry then redis.call('ZREM', by_id, old_entry) end
redis.call('HSET', row, 'entry', entry)
redis.call('ZADD', by_id, 0, entry)
for i = 4, #KEYS do redis.call('ZREM', KEYS[i], job_id) end
if send_at ~= '' then
  redis.call('ZADD', outbox, send_at, job_id)
else
  redis.call('ZADD', status_set, changed_at, job_id)
end
return 1
"""
_PRUNE = """
local status_set, by_time, by_id, before, limit, row = KEYS[1], KEYS[2], KEYS[3], unpack(ARGV)
local job_ids = redis.call('ZRANGEBYSCORE', status_set, '-inf', '(' .. before, 'LIMIT', 0, limit)
for _, job_id in ipairs(job_ids) do
  redis.call('ZREM', by_id, redis.call('HGET', row .. job_id, 'entry') or '')
  redis.call('DEL', row .. job_id)
  redis.call('ZREM', status_set, job_id)
  redis.call('ZREM', by_time, job_id)
end
return #job_ids
"""
_INDEX = """
local row, by_id, entry = KEYS[1], KEYS[2], ARGV[1]
if redis.call('EXISTS', row) == 0 then return end
redis.call('HSET', row, 'entry', entry)
redis.call('ZADD', by_id, 0, entry)
"""


def _entry(row: Row) -> str:
    return f"{row.task_id}\n{row.job_id}"


class RedisFailures:
    """A hash for each row. Sorted sets list all by time and by task id, and each in the outbox or under its status."""

    def __init__(self, client: Client, prefix: str, scope: Scope = PLAIN) -> None:
        self.client, self.scope = client, scope
        self._row = f"{prefix}:failed:job:"
        self._by_time = f"{prefix}:failed:by-time"
        self._by_id = f"{prefix}:failed:by-task-id"
        self._outbox = f"{prefix}:failed:outbox"
        self._by_status = {status.value: f"{prefix}:failed:status:{status}" for status in Status}
        self._save, self._prune, self._index = map(client.register_script, (_SAVE, _PRUNE, _INDEX))

    def get(self, job_id: str) -> Row | None:
        return self.get_many([job_id])[0]

    def get_many(self, job_ids: Sequence[str]) -> list[Row | None]:
        pipeline = self.client.pipeline(transaction=False)
        for job_id in job_ids:
            pipeline.hget(self._row + job_id, "row")
        return [
            _ROW.validate_json(data).opened(self.scope.keyring) if data else None
            for data in pipeline.execute()
        ]

    def message(self, job_id: str) -> bytes:
        return bytes(self.client.hget(self._row + job_id, "message"))

    def save(self, row: Row, message: bytes | None = None, is_failure: bool = False) -> bool:
        data = _ROW.dump_json(replace(row.sealed(self.scope.keyring), revision=row.revision + 1))
        times = row.failed_at.timestamp(), row.changed_at.timestamp()
        send_at = "" if row.send_at is None else row.send_at
        args = [row.job_id, row.revision, data, *times, self._by_status[row.status], send_at, _entry(row)]
        keys = [self._row + row.job_id, self._by_time, self._by_id, self._outbox, *self._by_status.values()]
        return bool(self._save(keys, args if message is None else [*args, message]))

    def find(self, where: RowFilter) -> Iterator[Row]:
        pages = [self._with_ids(where.ids)] if where.ids and not where.prefixes else self._pages(where)
        for job_ids in pages:
            found = (row for row in self.get_many(job_ids) if row and where.admits(row))
            yield from sorted(found, key=lambda row: row.failed_at, reverse=True)

    def _pages(self, where: RowFilter) -> Iterator[list[str]]:
        newest = where.failed_before.timestamp() if where.failed_before else "+inf"
        oldest = where.failed_after.timestamp() if where.failed_after else "-inf"
        while page := self.client.zrevrangebyscore(self._by_time, newest, oldest, 0, _PAGE, withscores=True):
            last = page[-1][1]  # a page takes every row of its last moment, so the next can start after that
            job_ids = [job_id for job_id, at in page if at > last] + self.client.zrangebyscore(
                self._by_time, last, last
            )
            yield [job_id.decode() for job_id in job_ids]
            newest = f"({last!r}"

    def _with_ids(self, ids: Sequence[str]) -> list[str]:
        """The job ids that these may stand for."""
        self._index_old_rows()
        pipeline = self.client.pipeline(transaction=False)
        for id_ in ids:
            pipeline.zrangebylex(self._by_id, f"[{id_}\n", f"({id_}\v")
        entries = [entry for found in pipeline.execute() for entry in found]
        return list({*ids, *(entry.decode().rpartition("\n")[2] for entry in entries)})

    def _index_old_rows(self) -> None:
        """Version 0.1 kept no index by task id. The first search adds its rows to it."""
        indexed, stored = self.client.pipeline().zcard(self._by_id).zcard(self._by_time).execute()
        if indexed < stored:
            for row in self.find(RowFilter()):
                self._index([self._row + row.job_id, self._by_id], [_entry(row)])

    def groups(self, where: RowFilter, by_part: bool) -> list[Group]:
        return grouped(self.find(where), by_part)

    def failed_causes(self, environment: str | None) -> list[Group]:
        return self.groups(RowFilter(statuses=(Status.FAILED,), environment=environment), False)

    def tally(self, workflow: str) -> list[Tally]:
        return tallied(self.find(RowFilter(workflow=workflow)))

    def newest(self, where: RowFilter) -> Row | None:
        return next(self.find(where), None)

    def unsent(self, now: float, limit: int) -> list[str]:
        job_ids = [
            each.decode() for each in self.client.zrangebyscore(self._outbox, "-inf", now, 0, 10 * limit)
        ]
        rows = self.get_many(job_ids) if job_ids else []
        return [row.job_id for row in rows if row and not self.scope.is_foreign(row.environment)][:limit]

    def prune(self, status: str, before: datetime, limit: int) -> int:
        return int(
            self._prune(
                [self._by_status[status], self._by_time, self._by_id], [before.timestamp(), limit, self._row]
            )
        )

    def unindexed(self) -> Iterator[list[str]]:
        for job_ids in self._pages(RowFilter()):
            yield [row.job_id for row in self.get_many(job_ids) if row and row.part is None]

    def after_commit(self, action: Callable[[], object]) -> None:
        action()
