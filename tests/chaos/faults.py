"""What a chaos run does to its workers and servers."""

import shutil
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
from tests.support.needs import until
from tests.support.sentinel import Watched

_SICK_FOR = 4.0
_GRACE_PERIOD = 7.0
_SKEW, _SKEWED_FOR = 10.0, 12.0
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
        self.workers = [self._new_worker(index).wait_for("ready") for index in range(2)]
        self.struck, self.stalls = [], []
        #: Those that the faults themselves send.
        self.jobs = set()
        with connection.cursor() as cursor:
            cursor.execute(f"CREATE TABLE {ORDERS} (number integer)")
        self.producers = count(FIRST_ORDER, FIRST_ORDER)
        self.producer = self._new_producer()
        self.repeating = {
            "kill a child": self._kill_a_child,
            "kill a worker": partial(self._replace_a_worker, lambda worker: worker.kill()),
            "kill a worker as it stops": self._kill_as_it_stops,
            "kill a worker beside one without PROTECT": self._kill_beside_an_unprotected_one,
        }
        # Sentinel replaces a primary that is frozen, and what that takes when it thaws is lost.
        if isinstance(broker, Watched):
            self.repeating["fail the broker over"] = broker.fail_over
        else:
            self.repeating["restart the broker"] = partial(self._restart, broker)
            self.repeating["freeze the broker"] = partial(self._sicken, broker.frozen)
        self.forgetting = {
            "empty the broker": partial(self._empty, broker),
            "purge a queue": partial(self._clear_the_queue, "queue_purge"),
            "delete a queue": partial(self._clear_the_queue, "queue_delete"),
            **({} if redis is broker else {"empty Redis": partial(self._empty, redis)}),
        }
        self.harmless = {
            "none": partial(time.sleep, 1),
            "kill a producer": self._kill_producers,
            "stop a worker": partial(self._replace_a_worker, lambda worker: worker.stop()),
            "stop a worker and its children": partial(self._replace_a_worker, _stop_as_systemd_does),
            "skew a clock": self._skew_a_clock,
            "restart the database": partial(self._restart, database),
            "freeze the database": partial(self._freeze_a_store, database),
            "fill Redis": lambda: self._sicken(redis.full),
        }
        if site.runtime.settings.PARKING == "database":  # as for a Redis of its own, below
            for name in ("restart the database", "freeze the database"):
                self.repeating[name] = self.harmless.pop(name)
        if isinstance(broker, servers.Moto):  # it keeps its messages in memory alone
            del self.repeating["restart the broker"]
        if isinstance(redis, Cluster):
            del self.harmless["fill Redis"]
            self.repeating["reshard"] = partial(self._sicken, partial(redis.moving, site.runtime.prefix))
            self.repeating["fail over"] = partial(self._fail_over, redis)
        elif redis is not broker:  # a job that was sent and not yet removed from the store is sent again
            self.repeating["restart Redis"] = partial(self._restart, redis)
            self.repeating["freeze Redis"] = partial(self._freeze_a_store, redis)

    def names(self, forget):
        if forget:
            return [*self.forgetting, "kill a worker", "kill a child"]
        return [*self.repeating, "kill a worker", *self.harmless]

    def strike(self, name):
        began = time.monotonic()
        (self.repeating | self.forgetting | self.harmless)[name]()
        self.struck.append(
            Struck(name, began, time.monotonic(), (name not in self.harmless) + ("broker" in name))
        )

    def supervise(self):
        """Celery itself exits if it loses a child while it starts. No worker may die of anything else."""
        for index, worker in enumerate(self.workers):
            if not worker.alive():
                assert "Could not start worker processes" in worker.log(), worker.log()[-3000:]
                self.workers[index] = self._new_worker(index)

    def send(self, *args, **options):
        for tries_left in (2, 1, 0):  # pooled connections die in a restart
            try:
                self.site.app.send_task(*args, **options)
                return
            except Exception:
                assert tries_left

    def _new_worker(self, index):
        queues = [*(queue["name"] for queue in self.site.config["queues"]), self._own_queue(index)]
        return self.site.worker(concurrency=4, queues=queues, wait=False, loglevel="WARNING")

    def _own_queue(self, index):
        return f"{self.site.queue}-{index}"

    def _begin_a_job(self, task="chaos.gated"):
        """On the first worker. Returns the job's number, and the name of the gate that ends it."""
        number, gate, queue = -1 - len(self.jobs), uuid4().hex, self._own_queue(0)
        self.jobs.add((number, queue))
        self.send(task, (number, queue, gate), task_id=str(number), queue=queue, expires=3600)
        self._wait_until(lambda: ledger.count(f"{gate}.begun"))
        return number, gate

    def _wait_until(self, condition):
        until(lambda: self.supervise() or condition(), 120)

    def _kill_as_it_stops(self):
        """A deploy whose grace period is too short for one job, and long enough for another."""
        (_, long), (_, short) = self._begin_a_job(), self._begin_a_job()
        self.workers[0].process.terminate()
        time.sleep(1)
        ledger.write(short)
        time.sleep(_GRACE_PERIOD)
        self.workers[0].kill()
        ledger.write(long)
        self.workers[0] = self._new_worker(0)

    def _kill_beside_an_unprotected_one(self):
        """It reads only the killed worker's own queue, since it would lose the other jobs' failures by right."""
        number, gate = self._begin_a_job()
        with self.site.without_protection():
            other = self.site.worker("-X", self.site.queue, queues=[self._own_queue(0)], loglevel="WARNING")
        self.workers.pop(0).kill()
        ledger.write(gate)
        until(lambda: ledger.count(f"{gate}.begun") > 1 or self.site.rows(str(number)), 120)
        other.stop()
        self.workers.insert(0, self._new_worker(0))

    def _skew_a_clock(self):
        """A third worker, whose clock is ahead, joins while jobs run. It leaves before the next fault."""
        gates = [self._begin_a_job(task)[1] for task in ("chaos.gated", "chaos.gated_late")]
        with self.site.configured(clock=_SKEW):
            other = self._new_worker(1).wait_for("ready")
        time.sleep(_SKEWED_FOR)
        for gate in gates:
            ledger.write(gate)
        other.stop()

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
        self.workers[index] = self._new_worker(index)

    def _restart(self, server):
        # Redis and PostgreSQL are killed outright; RabbitMQ is stopped, since it takes long to recover.
        server.stop() if isinstance(server, servers.RabbitMQ) else server.kill()
        time.sleep(self.rng.uniform(1, 3))
        server.start()

    def _empty(self, server):
        server.stop() if isinstance(server, servers.RabbitMQ) else server.kill()
        for data in ("appendonlydir", "data"):
            shutil.rmtree(server.folder / data, ignore_errors=True)
        server.start()

    def _clear_the_queue(self, method):
        with self.site.app.connection_for_write() as broker:
            channel, queue = broker.default_channel, self.site.queue
            if method == "queue_delete" and self.site.runtime.broker.is_redis:
                channel.client.delete(queue)  # kombu deletes only a queue that this process has bound
            else:
                getattr(channel, method)(queue)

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
