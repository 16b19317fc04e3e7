"""Jobs that fail, crash and succeed at random, while workers are killed and servers restart.

It exits with 1 if a job is lost: the ledger shows no success for it, and it has no row.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import cycle

import django
import psutil
from django.db import connection

from tests.support import ledger, servers
from tests.support.site import Site

TASKS = ["chaos.plain"] * 6 + ["chaos.breaker", "chaos.budget", "chaos.concurrency", "chaos.idempotency"]
SAFEGUARDS = ("late-ack", "atomic-fetch", "crash-count")


class Chaos:
    def __init__(self, site, broker, database, redis, options):
        self.site, self.options, self.rng = site, options, random.Random(options.seed)
        self.servers = {
            "restart the broker": broker,
            "restart the database": database,
            "restart Redis": redis,
        }
        self.workers = [self.new_worker().wait_for("ready") for _ in range(2)]
        self.sent, self.faults = 0, Counter()

    def new_worker(self):
        return self.site.worker(concurrency=4, wait=False, loglevel="WARNING")

    def send(self, count):
        for number in range(self.sent, min(self.sent + count, self.options.jobs)):
            task, arguments = self.rng.choice(TASKS), (number, self.options.seed)
            for tries_left in (2, 1, 0):  # pooled connections die in a restart
                try:
                    self.site.app.send_task(task, arguments, task_id=str(number))
                    break
                except Exception:
                    assert tries_left
            self.sent += 1

    def strike(self, fault):
        self.faults[fault] += 1
        index = self.rng.randrange(len(self.workers))
        if server := self.servers.get(fault):
            # Redis and PostgreSQL are killed outright; RabbitMQ is stopped, since it takes long to recover.
            server.stop() if isinstance(server, servers.RabbitMQ) else server.kill()
            time.sleep(self.rng.uniform(1, 3))
            server.start()
        elif fault == "kill a child":
            with suppress(psutil.NoSuchProcess, IndexError):
                self.rng.choice(self.workers[index].family()[1:]).kill()
        else:
            self.workers[index].kill()
            self.workers[index] = self.new_worker()

    def supervise(self):
        """Celery itself exits if it loses a child while it starts. No worker may die of anything else."""
        for index, worker in enumerate(self.workers):
            if not worker.alive():
                assert "Could not start worker processes" in worker.log(), worker.log()[-3000:]
                self.workers[index] = self.new_worker()

    def succeeded(self):
        return Counter(
            entry["job"] for entry in ledger.read(self.site.queue) if entry["event"] == "succeeded"
        )

    def accounted(self):
        connection.close()
        rows = {int(row.task_id) for row in self.site.rows() if row.status == "failed"}
        return rows | set(self.succeeded())

    def run(self):
        faults = [
            "kill a child",
            "kill a worker",
            "kill a worker",
            *(name for name, s in self.servers.items() if s),
        ]
        self.rng.shuffle(faults)
        for fault in cycle(faults):
            if self.sent == self.options.jobs:
                break
            self.send(min(self.options.jobs // len(faults) + 1, 250))
            self.wait_until(self.sent - 250, patience=5)
            self.strike(fault)
        self.wait_until(self.sent, patience=self.options.patience)
        return self.report()

    def wait_until(self, count, patience):
        """Until that many jobs are accounted for, or none has run for `patience` seconds."""
        runs, since = None, time.monotonic()
        while time.monotonic() - since < patience:
            time.sleep(0.5)
            self.supervise()
            if len(self.accounted()) >= count:
                return
            if runs != (runs := ledger.count(self.site.queue)):
                since = time.monotonic()

    def report(self):
        lost = set(range(self.sent)) - self.accounted()
        successes, rows = self.succeeded(), self.site.rows()
        print(f"  faults: {dict(self.faults)}")
        print(
            f"  {self.sent:,} jobs: {len(successes):,} succeeded; rows: {dict(Counter(row.reason for row in rows))}"
        )
        print(f"  succeeded more than once: {sum(count > 1 for count in successes.values())}")
        print(f"  lost: {len(lost)} {sorted(lost)[:10] or ''}", flush=True)
        return len(lost)


def on_broker(name, options):
    print(f"{name}, seed {options.seed}:", flush=True)
    with servers.Redis() as redis, servers.PostgreSQL() as database:
        with servers.RabbitMQ() if name == "rabbitmq" else nullcontext(redis) as broker:
            transport = {"confirm_publish": True} if name == "rabbitmq" else {"visibility_timeout": 5}
            settings = {"PARK_AFTER": "200ms", "REDIS_URL": redis.url}
            more = {
                "conf": {"broker_transport_options": transport},
                "tasks": ["tests.chaos_tasks"],
                "without": options.without,
            }
            with Site(ledger.folder(), broker.url, None, database.database(), settings, **more) as site:
                return Chaos(site, broker, database, None if broker is redis else redis, options).run()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--broker", choices=("redis", "rabbitmq"), help="default: one, then the other")
    parser.add_argument("--without", choices=SAFEGUARDS, help="switch a safeguard off, to see jobs lost")
    parser.add_argument("--patience", type=float, default=60, help="seconds with no run before the count")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="retrykit-chaos-") as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="tests.settings", RETRYKIT_TEST_LEDGER=folder)
        django.setup()
        return sum(
            on_broker(name, options)
            for name in ([options.broker] if options.broker else ["redis", "rabbitmq"])
        )


if __name__ == "__main__":
    sys.exit(bool(main()))
