"""The batch store in Redis."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from pydantic import TypeAdapter

from celery_retrykit.stores.batches import MOVING, Batch, BatchStatus, Member, Reports, Share
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.redis.failures import RedisFailures

_BATCH = TypeAdapter(Batch)
_PAGE = 1000
_LOCK_FOR = 30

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
    """For each batch a hash, its members and their fates; and sorted sets of all batches and of unfinished ones."""

    def __init__(self, failures: RedisFailures, prefix: str) -> None:
        self.client, self.failures, self.keyring = failures.client, failures, failures.scope.keyring
        self._batch = f"{prefix}:batch:"
        self._unfinished, self._all = f"{prefix}:batches:unfinished", f"{prefix}:batches:all"
        self._save, self._hear = map(self.client.register_script, (_SAVE, _HEAR))

    def create(self, batch: Batch, members: Iterable[tuple[str, int]]) -> int:
        wanted, total = [f"{job_id}:{generation}" for job_id, generation in members], 0
        with self.client.lock(f"{self._all}:lock", timeout=_LOCK_FOR):
            if self.get(batch.id):
                return 0
            owned = self._owned()
            entries = (entry for entry in wanted if entry not in owned)
            while page := list(islice(entries, _PAGE)):
                total = self.client.rpush(f"{self._batch}{batch.id}:members", *page)
            if total:
                self.save(replace(batch, total=total))
        return total

    def owners(self, members: Sequence[tuple[str, int]]) -> dict[str, str]:
        owned = self._owned()
        return {job_id: id_ for job_id, generation in members if (id_ := owned.get(f"{job_id}:{generation}"))}

    def _owned(self) -> dict[str, str]:
        return {
            entry.decode(): batch.id
            for batch in self._load(self.client.zrange(self._unfinished, 0, -1))
            for entry in self.client.lrange(f"{self._batch}{batch.id}:members", 0, -1)
        }

    def get(self, batch_id: str) -> Batch | None:
        data, error, *counts = self.client.hmget(
            self._batch + batch_id, "batch", "last_error", *Reports._fields
        )
        if data is None:
            return None
        heard = Reports(*(int(count or 0) for count in counts))
        return replace(
            _BATCH.validate_json(data), heard=heard, last_error=(error or b"").decode()
        ).with_texts(self.keyring.open)

    def save(self, batch: Batch) -> bool:
        data = _BATCH.dump_json(
            replace(batch.with_texts(self.keyring.seal), revision=batch.revision + 1),
            exclude={"heard", "last_error"},
        )
        is_over = batch.status in (BatchStatus.DONE, BatchStatus.CANCELLED)
        keys = [self._batch + batch.id, self._unfinished, self._all]
        return bool(self._save(keys, [batch.id, batch.revision, data, batch.created, int(is_over)]))

    def count_report(self, batch_id: str, outcome: str, error: str) -> None:
        self._hear([self._batch + batch_id], [outcome, error])

    def set_last_error(self, batch_id: str, error: str) -> None:
        self.client.hset(self._batch + batch_id, "last_error", error)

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

    def unsettled(self, batch_id: str, after: int) -> tuple[list[tuple[Member, Row | None]], int | None]:
        if not (page := self.members(batch_id, after, _PAGE)):
            return [], None
        fates = self.client.hmget(f"{self._batch}{batch_id}:fates", [member.position for member in page])
        members = [member for member, fate in zip(page, fates, strict=True) if fate in (None, b" ", b"out ")]
        rows = self.failures.get_many([member.job_id for member in members])
        return list(zip(members, rows, strict=True)), page[-1].position

    def settle(self, batch_id: str, fates: Mapping[int, tuple[str, str]]) -> None:
        if fields := {position: " ".join(fate) for position, fate in fates.items()}:
            self.client.hset(f"{self._batch}{batch_id}:fates", mapping=fields)

    def shares(self, batch_id: str) -> list[Share]:
        key = self._batch + batch_id
        fates, total = self.client.pipeline().hvals(f"{key}:fates").llen(f"{key}:members").execute()
        counts = Counter(fates) + Counter({b" ": total - len(fates)})
        parts = {alike.decode().partition(" "): jobs for alike, jobs in counts.items()}
        return [Share(fate, error, jobs) for (fate, _, error), jobs in parts.items()]

    def prune(self, before: float) -> None:
        for id_ in self.client.zrangebyscore(self._all, "-inf", before, 0, 100):
            if self.client.zscore(self._unfinished, id_) is None:
                key = self._batch + id_.decode()
                self.client.pipeline().unlink(key, f"{key}:members", f"{key}:fates").zrem(
                    self._all, id_
                ).execute()

    def _load(self, ids: Iterable[bytes]) -> list[Batch]:
        return [batch for id_ in ids if (batch := self.get(id_.decode()))]
