"""What a chaos run does to its workers and servers."""

import time
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple
from uuid import uuid4

import psutil
from django.db import connection

from tests.chaos.producer import FIRST_ORDER, ORDERS
from tests.support import ledger, servers
from tests.support.cluster import Cluster
from tests.support.sentinel import Watched

_SICK_FOR = 4.0
_HEALTHY_JOBS = 20
_HEALTHY_PATIENCE = 40.0


class Struck(NamedTuple):
    name: str
    began: float
    ended: float
    #: How many more runs it can cause: one by taking an acknowledgement away, and for the broker one more by
    #: taking the confirmation of a retry that has arrived, which is then parked too.
    repeats: int


class Faults:
    def __init__(self, site, rng, broker, database, redis):
        self.site, self.rng = site, rng
        self.workers = [self._new_worker().wait_for("ready") for _ in range(2)]
        self.struck, self.stalls = [], []
        with connection.cursor() as cursor:
            cursor.execute(f"CREATE TABLE {ORDERS} (number integer)")
        self.producers = count(FIRST_ORDER, FIRST_ORDER)
        self.producer = self._new_producer()
        self.repeating = {
            "kill a child": self._kill_a_child,
            "kill a worker": partial(self._replace_a_worker, lambda worker: worker.kill()),
        }
        # Sentinel replaces a primary that is frozen, and what that takes when it thaws is lost.
        if isinstance(broker, Watched):
            self.repeating["fail the broker over"] = broker.fail_over
        else:
            self.repeating["restart the broker"] = partial(self._restart, broker)
            self.repeating["freeze the broker"] = partial(self._sicken, broker.frozen)
        self.harmless = {
            "kill a producer": self._kill_producers,
            "stop a worker": partial(self._replace_a_worker, lambda worker: worker.stop()),
            "stop a worker and its children": partial(self._replace_a_worker, _stop_as_systemd_does),
            "restart the database": partial(self._restart, database),
            "freeze the database": partial(self._freeze_a_store, database),
            "fill Redis": lambda: self._sicken(redis.full),
        }
        if isinstance(broker, servers.Moto):  # it keeps its messages in memory alone
            del self.repeating["restart the broker"]
        if isinstance(redis, Cluster):
            del self.harmless["fill Redis"]
            self.repeating["reshard"] = partial(self._sicken, partial(redis.moving, site.runtime.prefix))
            self.repeating["fail over"] = partial(self._fail_over, redis)
        elif redis is not broker:  # a job that was sent and not yet removed from the store is sent again
            self.repeating["restart Redis"] = partial(self._restart, redis)
            self.repeating["freeze Redis"] = partial(self._freeze_a_store, redis)

    def names(self):
        return [*self.repeating, "kill a worker", *self.harmless]

    def strike(self, name):
        began = time.time()
        (self.repeating | self.harmless)[name]()
        self.struck.append(Struck(name, began, time.time(), (name in self.repeating) + ("broker" in name)))

    def supervise(self):
        """Celery itself exits if it loses a child while it starts. No worker may die of anything else."""
        for index, worker in enumerate(self.workers):
            if not worker.alive():
                assert "Could not start worker processes" in worker.log(), worker.log()[-3000:]
                self.workers[index] = self._new_worker()

    def send(self, *args, **options):
        for tries_left in (2, 1, 0):  # pooled connections die in a restart
            try:
                self.site.app.send_task(*args, **options)
                return
            except Exception:
                assert tries_left

    def _new_worker(self):
        queues = [queue["name"] for queue in self.site.config["queues"]]
        return self.site.worker(concurrency=4, queues=queues, wait=False, loglevel="WARNING")

    def _new_producer(self):
        seed = self.rng.randrange(1000)
        return self.site.spawn("-m", "tests.chaos.producer", str(next(self.producers)), str(seed))

    def _kill_producers(self):
        for _ in range(3):
            self.producer.wait_for("ready")
            time.sleep(self.rng.uniform(0.5, 1))
            self.producer.kill()
            self.producer = self._new_producer()

    def _kill_a_child(self):
        with suppress(psutil.NoSuchProcess, IndexError):
            self.rng.choice(self.rng.choice(self.workers).family()[1:]).kill()

    def _replace_a_worker(self, end):
        self.supervise()
        index = self.rng.randrange(len(self.workers))
        end(self.workers[index].wait_for("ready"))
        self.workers[index] = self._new_worker()

    def _restart(self, server):
        # Redis and PostgreSQL are killed outright; RabbitMQ is stopped, since it takes long to recover.
        server.stop() if isinstance(server, servers.RabbitMQ) else server.kill()
        time.sleep(self.rng.uniform(1, 3))
        server.start()

    def _fail_over(self, cluster):
        cluster.fail_over(self.site.runtime.prefix).start()
        cluster.settle()

    def _sicken(self, sickness):
        with sickness():
            time.sleep(_SICK_FOR)

    def _freeze_a_store(self, server):
        """It stays frozen until jobs that do not need it have run, behind all those that do."""
        key = uuid4().hex
        with server.frozen():
            time.sleep(_SICK_FOR)
            for _ in range(_HEALTHY_JOBS):
                self.send("chaos.healthy", (key,))
            deadline = time.monotonic() + _HEALTHY_PATIENCE
            while ledger.count(key) < _HEALTHY_JOBS and time.monotonic() < deadline:
                time.sleep(0.1)
            if ledger.count(key) < _HEALTHY_JOBS:
                self.stalls.append(type(server).__name__)


def _stop_as_systemd_does(worker):
    for process in worker.family():
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    worker.process.wait(60)
