"""The site's days, and the sizes of what it stores."""

import re
import time
from collections import Counter
from contextlib import contextmanager
from uuid import uuid4

from celery import chord
from django.apps import apps
from django.db import transaction

from celery_retrykit import find_jobs, override_policy, pause, waiting_jobs
from celery_retrykit.jobs import tracking
from django_retrykit.models import FailedJob, TrackedJob
from tests.month.clock import OFFSET, movable_clock
from tests.month.tasks import register
from tests.support import servers
from tests.support.needs import until

DAY = 86400
_LENGTH_OF = {b"hash": "HLEN", b"zset": "ZCARD", b"set": "SCARD", b"list": "LLEN"}
_STILL_FOR, _PATIENCE = 2.0, 60


class BusySite:
    def __init__(self, site, redis, clock):
        self.site, self.redis, self.clock = site, redis.client, clock
        self.tasks = register(site.app)
        self.first = site.worker(concurrency=2).wait_for("is now the leader")
        self.other = site.worker()

    def spend_a_day(self, customers):
        """Of each customer's three jobs that give up, one is requeued, one discarded, and one left as it is."""
        names = [uuid4().hex for _ in range(customers)]
        pause("month.plain", key=names[0], until="1h")
        override_policy("month.retries", {"max_attempts": 9}, until="1h")
        for customer in names:
            self._send_for(customer)
        failed = FailedJob.objects.filter(status="failed", task_name="month.gives_up")
        to_requeue, to_discard = (failed.filter(exception_message=cause) for cause in ("requeue", "discard"))
        self.site.until(lambda: to_requeue.count() == to_discard.count() == customers, _PATIENCE)
        to_requeue.requeue(rate=500)
        to_discard.discard()
        self.site.until(
            lambda: not (to_requeue | FailedJob.objects.filter(status="requeued")).exists(), _PATIENCE
        )
        self._wait_for_the_jobs()
        for job in waiting_jobs(task="month.outboxed"):
            job.cancel()
        self.pass_time(DAY)

    def _send_for(self, customer):
        tasks = self.tasks
        for times in range(3):
            tasks.plain.delay(customer)
            tasks.retries.delay(customer, times)
            tasks.guarded.delay(customer)
            tasks.ordered.delay(customer)
            with transaction.atomic():
                tasks.unique.delay(customer)
                tasks.outboxed.delay(customer)
        for cause in ("requeue", "discard", "leave"):
            tasks.gives_up.delay(customer, cause)
        tasks.outboxed.apply_async((customer,), countdown=7200)
        chord([tasks.retries.si(customer, times) for times in (0, 2)])(tasks.plain.s())
        tasks.retries.starmap([(customer, 0), (customer, 1)]).delay()
        queued = tasks.plain.apply_async((customer,), queue="unread")
        self._write_records()
        assert [job.cancel() for job in find_jobs(task_id=queued.id)] == [True]
        self.redis.delete("unread")

    def deploy(self, kills):
        (self.other.kill if kills else self.other.stop)()
        self.other = self.site.worker()

    def pass_time(self, seconds):
        self.clock.move(seconds)
        time.sleep(0.1)  # the workers look at the clock every 50 ms
        self.site.until(lambda: not list(waiting_jobs()), _PATIENCE)
        self._wait_for_the_jobs()

    def _write_records(self):
        tracking.buffer_of(self.site.runtime).write(self.site.runtime.database.tracked)

    def _wait_for_the_jobs(self):
        self._write_records()
        under_way = TrackedJob.objects.filter(state__in=["queued", "received", "running"])
        self.site.until(
            lambda: not (self.redis.exists(self.site.queue, "unacked") or under_way.exists()), _PATIENCE
        )

    def settled_sizes(self):
        """Once a leader is at work again, and they have stopped changing."""
        self.site.until(lambda: len(self.site.runtime.dispatchers.live()) == 2)
        looks = [self.sizes()]

        def is_still():
            time.sleep(_STILL_FOR)
            looks.append(self.sizes())
            return looks[-1] == looks[-2]

        until(is_still, 30, lambda: looks[-1].items() ^ looks[-2].items())
        return looks[-1]

    def sizes(self):
        """The rows of each table, and the entries of each kind of key. Those with none are left out."""
        models = apps.get_app_config("django_retrykit").get_models()
        sizes = Counter({model.__name__: model.objects.count() for model in models if not model._meta.proxy})
        for key in set(self.redis.scan_iter(count=1000)) - {OFFSET.encode()}:
            command = _LENGTH_OF.get(self.redis.type(key))
            kind = re.sub(r"[0-9a-f][0-9a-f-]{7,}.*", "*", key.decode().replace(self.site.queue, "app"))
            sizes[kind] += self.redis.execute_command(command, key) if command else 1
        return dict(+sizes)


@contextmanager
def busy_site(make_site):
    """`make_site` is given a broker's address and the site's options."""
    options = {"retrykit": {"PROTECT": True}, "tasks": ["tests.month.in_a_worker"]}
    with servers.Redis("--appendonly", "no") as redis, movable_clock(redis.url) as clock:
        with make_site(redis.url, backend=redis.url, **options) as site:
            yield BusySite(site, redis, clock)
