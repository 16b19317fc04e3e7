"""A worker that imports this finds a job only if it is woken for it."""

from celery_retrykit import background
from celery_retrykit.stores.redis_parking import RedisParking
from celery_retrykit.worker import redis_acks, redis_fetch

redis_fetch._LOOK = background.POLL = background.LONGEST_POLL = 3600.0
_rest = RedisParking.rest
RedisParking.rest = lambda self, poll: rest if (rest := _rest(self, poll)) < 60 else poll
redis_acks.UnackedMessages._owe_acknowledged = lambda self: None
