"""The batch store in Redis."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from pydantic import TypeAdapter

from celery_retrykit.stores.batches import MOVING, Batch, BatchStatus, FirstAttempts, Member, Share
from celery_retrykit.stores.redis_failures import RedisFailures

_BATCH = TypeAdapter(Batch)
_PAGE = 1000

_SAVE = """
local batch, unfinished, all = KEYS[1], KEYS[2], KEYS[3]
local id, revision, data, created, is_over = unpack(ARGV)
if (redis.call('HGET', batch, 'revision') or '0') ~= revision then return 0 end
redis.call('HSET', batch, 'batch', data)
redis.call('HINCRBY', batch, 'revision', 1)
redis.call('ZADD', all, created, id)
if is_over == '1' then redis.call('ZREM', unfinished, id) else redis.call('ZADD', unfinished, created, id) end
return 1
"""
_HEAR = """
if redis.call('EXISTS', KEYS[1]) == 0 then return end
redis.call('HINCRBY', KEYS[1], ARGV[1], 1)
if ARGV[2] ~= '' then redis.call('HSET', KEYS[1], 'last_error', ARGV[2]) end
"""


class RedisBatches:
    """A hash and a list of members for each batch, with sorted sets of all batches and of unfinished ones."""

    def __init__(self, failures: RedisFailures, prefix: str) -> None:
        self.client, self.failures = failures.client, failures
        self._batch = f"{prefix}:batch:"
        self._unfinished, self._all = f"{prefix}:batches:unfinished", f"{prefix}:batches:all"
        self._save, self._hear = map(self.client.register_script, (_SAVE, _HEAR))

    def create(self, batch: Batch, members: Iterable[tuple[str, int]]) -> int:
        entries, total = (f"{job_id}:{generation}" for job_id, generation in members), 0
        while page := list(islice(entries, _PAGE)):
            total = self.client.rpush(f"{self._batch}{batch.id}:members", *page)
        if total:
            self.save(replace(batch, total=total))
        return total

    def get(self, batch_id: str) -> Batch | None:
        data, error, *counts = self.client.hmget(
            self._batch + batch_id, "batch", "last_error", *FirstAttempts._fields
        )
        if data is None:
            return None
        heard = FirstAttempts(*(int(count or 0) for count in counts))
        return replace(_BATCH.validate_json(data), heard=heard, last_error=(error or b"").decode())

    def save(self, batch: Batch) -> bool:
        data = _BATCH.dump_json(replace(batch, revision=batch.revision + 1), exclude={"heard", "last_error"})
        is_over = batch.status in (BatchStatus.DONE, BatchStatus.CANCELLED)
        keys = [self._batch + batch.id, self._unfinished, self._all]
        return bool(self._save(keys, [batch.id, batch.revision, data, batch.created, int(is_over)]))

    def count_first_attempt(self, batch_id: str, outcome: str, error: str) -> None:
        self._hear([self._batch + batch_id], [outcome, error])

    def moving(self) -> list[Batch]:
        return [
            batch
            for batch in self._load(self.client.zrange(self._unfinished, 0, -1))
            if batch.status in MOVING
        ]

    def latest(self, limit: int) -> list[Batch]:
        ids = [
            id_ for key in (self._unfinished, self._all) for id_ in self.client.zrevrange(key, 0, limit - 1)
        ]
        return self._load(list(dict.fromkeys(ids))[:limit])

    def members(self, batch_id: str, after: int, limit: int) -> list[Member]:
        entries = self.client.lrange(f"{self._batch}{batch_id}:members", after, after + limit - 1)
        pairs = (entry.decode().split(":") for entry in entries)
        return [Member(position, job_id, int(gen)) for position, (job_id, gen) in enumerate(pairs, after + 1)]

    def shares(self, batch_id: str) -> list[Share]:
        counts: Counter[tuple[bool, str, str]] = Counter()
        after = 0
        while members := self.members(batch_id, after, _PAGE):
            rows = self.failures.get_many([member.job_id for member in members])
            for member, row in zip(members, rows, strict=True):
                if row:
                    counts[row.generation > member.generation, row.status, row.exception_type] += 1
            after = members[-1].position
        return [Share(*alike, jobs) for alike, jobs in counts.items()]

    def prune(self, before: float) -> None:
        for id_ in self.client.zrangebyscore(self._all, "-inf", before, 0, 100):
            if self.client.zscore(self._unfinished, id_) is None:
                key = self._batch + id_.decode()
                self.client.pipeline().unlink(key, f"{key}:members").zrem(self._all, id_).execute()

    def _load(self, ids: Iterable[bytes]) -> list[Batch]:
        return [batch for id_ in ids if (batch := self.get(id_.decode()))]
