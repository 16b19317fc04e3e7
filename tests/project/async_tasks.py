"""Tasks with `async def` bodies."""

import asyncio
import time

from celery import shared_task
from celery.exceptions import SoftTimeLimitExceeded

from celery_retrykit import RetryTask, current_context
from tests.project.tasks import QUICK, next_step, perform
from tests.support import ledger


async def follow(self, key, script):
    await asyncio.sleep(0)
    step = next_step(key, script, id=self.request.id, retries=self.request.retries)
    if step == "retry":
        raise self.retry(countdown=0)
    return perform(key, step)


play = shared_task(name="async.play", base=RetryTask, bind=True, policy=QUICK)(follow)
ruled = shared_task(name="async.ruled", bind=True)(follow)
plain = shared_task(name="async.plain", bind=True)(follow)
with_options = shared_task(
    name="async.with_options", base=RetryTask, bind=True, autoretry_for=(OSError,), default_retry_delay=0.05
)(follow)


@shared_task(name="async.meets", base=RetryTask, policy={"max_attempts": 1})
async def meets(key, number):
    """Ends only once so many run at the same time."""
    from django.contrib.auth.models import User

    ledger.write(key)
    while ledger.count(key) < number:
        await asyncio.sleep(0.02)
        time.sleep(0.01)  # on gevent, this lets another job run in the middle of a step
    return [current_context().task_id, await User.objects.acount()]


@shared_task(name="async.queries", base=RetryTask, policy={"max_attempts": 1})
def queries(key):
    from django.contrib.auth.models import User

    count = User.objects.count()
    ledger.write(key)
    return count


async def dawdle(how):
    try:
        if how == "blocks":
            time.sleep(600)
        await asyncio.gather(asyncio.sleep(600), asyncio.sleep(600))
    except SoftTimeLimitExceeded:
        if how == "lets it out":
            raise
        await asyncio.sleep(0)
        return "cleaned up"


ONCE = {"base": RetryTask, "policy": {"max_attempts": 1}}
soft = shared_task(name="async.soft", soft_time_limit=4, **ONCE)(dawdle)
hard = shared_task(name="async.hard", time_limit=2, **ONCE)(dawdle)
