"""Jobs that fail, crash and succeed at random, while workers and servers are killed, frozen and restarted.

It exits with 1 if a job is lost, ran although its transaction was rolled back, or ran more often than its policy and
the faults explain; if a unique key is left behind; or if a frozen store stopped the jobs that do not need it.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import cycle

import django
from django.db import connection

from tests.chaos import verdict
from tests.chaos.faults import Faults
from tests.chaos.producer import countdown
from tests.support import ledger, servers
from tests.support.cluster import Cluster
from tests.support.sentinel import Watched
from tests.support.site import Site

KINDS = ["unguarded"] * 4 + ["plain"] * 3 + ["breaker", "budget", "concurrency", "idempotency", "rate"]
SAFEGUARDS = ("late-ack", "atomic-fetch", "crash-count", "own-queue", "start-marks", "outbox")
QUEUES = [
    {"name": "orders", "exchange": "shop", "key": "order.#"},
    {"name": "payments", "exchange": "shop", "key": "#.paid"},
]
#: The broker, if it is not the store; the store; and the transport's options.
SETUPS = {
    "redis": (None, servers.Redis, {"visibility_timeout": 5}),
    "rabbitmq": (servers.RabbitMQ, servers.Redis, {"confirm_publish": True}),
    "sqs": (servers.Moto, servers.Redis, servers.Moto.options(visibility_timeout=15)),
    "quorum": (servers.RabbitMQ, servers.Redis, {"confirm_publish": True}),
    "sentinel": (None, Watched, {"visibility_timeout": 5, **Watched.options}),
    "cluster": (servers.Redis, Cluster, {"visibility_timeout": 5}),
}
_THROUGH_THE_EXCHANGE = _SCHEDULED = 0.1
_MOST_FAULTS = 100
#: RabbitMQ can take this long to pass on what was in Celery's delayed delivery.
_DELAYED_AFTER_A_RESTART = 180


class Chaos:
    def __init__(self, site, broker, database, redis, options):
        self.site, self.options, self.rng = site, options, random.Random(options.seed)
        self.faults = Faults(site, self.rng, broker, database, redis)
        self.sent, self.jobs, self.progress = 0, set(), verdict.Progress(site)

    def send(self, count):
        for number in range(self.sent, min(self.sent + count, self.options.jobs)):
            task, route, queues = f"chaos.{self.rng.choice(KINDS)}", {}, [self.site.queue]
            has_topics = not self.site.config["broker"].startswith("sqs")
            if has_topics and task == "chaos.unguarded" and self.rng.random() < _THROUGH_THE_EXCHANGE:
                route = {"queue": "orders", "routing_key": "order.paid"}
                queues = [queue["name"] for queue in QUEUES]
            # Celery's delayed delivery would ignore that routing key.
            if self.rng.random() < _SCHEDULED and not (route and self.site.config["is_quorum"]):
                route["countdown"] = countdown(self.site.config, self.rng.uniform(0, 2))
                if self.site.config["is_quorum"]:
                    ledger.write(self.site.queue, event="delayed", job=number, queue=self.site.queue)
            self.faults.send(task, (number, self.options.seed), task_id=str(number), **route)
            self.jobs |= {(number, queue) for queue in queues}
            self.sent += 1

    def run(self):
        names = self.options.fault or self.faults.names()
        self.rng.shuffle(names)
        for name in cycle(names):
            if self.sent == self.options.jobs:
                break
            self.send(min(self.options.jobs // len(names) + 1, max(250, self.options.jobs // _MOST_FAULTS)))
            self.wait_until(lambda: len(self.jobs - self.progress.accounted()) <= 250, patience=5)
            self.faults.strike(name)
            if len(self.faults.struck) % 20 == 0:
                print(f"  {self.sent:,} sent", flush=True)
        self.faults.producer.kill()
        connection.close()
        self.jobs |= verdict.committed(self.site)
        more = _DELAYED_AFTER_A_RESTART * self.site.config["is_quorum"]
        self.wait_until(self.is_over, patience=self.options.patience + more)
        return verdict.report(self.site, self.jobs, self.faults)

    def is_over(self):
        return self.jobs <= self.progress.accounted() and not verdict.held_keys()

    def wait_until(self, condition, patience):
        """Or until no job has run for `patience` seconds."""
        runs, since = None, time.monotonic()
        while time.monotonic() - since < patience:
            time.sleep(0.5)
            self.faults.supervise()
            connection.close()
            if condition():
                return
            if runs != (runs := self.progress.runs(with_orders=not self.faults.producer.alive())):
                since = time.monotonic()


def on_broker(name, options):
    print(f"{name}, seed {options.seed}:", flush=True)
    broker_class, store_class, transport = SETUPS[name]
    with store_class() as redis, servers.PostgreSQL() as database:
        with broker_class() if broker_class else nullcontext(redis) as broker:
            settings = {"PARK_AFTER": "200ms", "PROTECT": True}
            settings |= {} if redis is broker else {"REDIS_URL": redis.url}
            settings["OUTBOX"] = ["chaos.order"] * (options.without != "outbox")
            more = {
                "conf": {"broker_transport_options": transport},
                "tasks": ["tests.chaos.tasks"],
                "queues": QUEUES,
                "without": options.without,
                "is_quorum": name == "quorum",
            }
            with Site(ledger.folder(), broker.url, None, database.database(), settings, **more) as site:
                return Chaos(site, broker, database, redis, options).run()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--broker", choices=SETUPS, help="default: redis, then rabbitmq")
    parser.add_argument("--fault", action="append", help="only this one, such as 'kill a worker'")
    parser.add_argument("--without", choices=SAFEGUARDS, help="switch a safeguard off, to see the run fail")
    parser.add_argument("--patience", type=float, default=60, help="seconds with no run before the count")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="retrykit-chaos-") as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="tests.settings", RETRYKIT_TEST_LEDGER=folder)
        django.setup()
        brokers = [options.broker] if options.broker else ["redis", "rabbitmq"]
        return [on_broker(name, options) for name in brokers]


if __name__ == "__main__":
    sys.exit(not all(main()))
