"""A worker that imports this finds a job only if it is woken for it."""

from celery_retrykit.background import duties
from celery_retrykit.stores.redis.parking import RedisParking
from celery_retrykit.waiting import guard_timers
from celery_retrykit.worker.redis import acks as redis_acks
from celery_retrykit.worker.redis import fetch as redis_fetch

redis_fetch._LOOK = redis_fetch._LOOK_AS_A_FOLLOWER = guard_timers.POLL = duties.LONGEST_POLL = 3600.0
_rest = RedisParking.rest
RedisParking.rest = lambda self, poll: rest if (rest := _rest(self, poll)) < 60 else poll
redis_acks.UnackedMessages._owe_acknowledged = lambda self: None
