"""Jobs that fail, crash and succeed at random, while workers and servers are killed, frozen and restarted.

It exits with 1 if a job is lost, ran although its transaction was rolled back, or ran more often than its policy and
the faults explain; if a live worker was called dead, or a job was called lost that no server had forgotten; if a unique
key is left behind; if a frozen store stopped the jobs that do not need it; if a workflow did not come to its result;
or if a job repeated a step that it must not, or ran out of order.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from importlib import import_module
from itertools import cycle

import django
from django.db import connection

from tests.chaos import resuming, verdict
from tests.chaos.faults import Faults
from tests.chaos.producer import countdown
from tests.chaos.workflows import Workflows
from tests.support import ledger, servers
from tests.support.cluster import Cluster
from tests.support.sentinel import Watched
from tests.support.site import Site

KINDS = ["unguarded"] * 4 + ["plain"] * 3 + ["breaker", "budget", "concurrency", "idempotency", "rate"]
SAFEGUARDS = ("late-ack", "atomic-fetch", "crash-count", "own-queue", "start-marks", "outbox", "tracking")
QUEUES = [
    {"name": "orders", "exchange": "shop", "key": "order.#"},
    {"name": "payments", "exchange": "shop", "key": "#.paid"},
]
#: The broker, if it is not the store; the store; and the transport's options.
SETUPS = {
    "redis": (None, servers.Redis, {}),
    "rabbitmq": (servers.RabbitMQ, servers.Redis, {"confirm_publish": True}),
    "sqs": (servers.Moto, servers.Redis, servers.Moto.options(visibility_timeout=15)),
    "quorum": (servers.RabbitMQ, servers.Redis, {"confirm_publish": True}),
    "sentinel": (None, Watched, Watched.options),
    "cluster": (servers.Redis, Cluster, {}),
}
_THROUGH_THE_EXCHANGE = _SCHEDULED = 0.1
_MOST_FAULTS = 100
_JOBS_TO_A_CHECKOUT = 15
#: RabbitMQ can take this long to pass on what was in Celery's delayed delivery.
_DELAYED_AFTER_A_RESTART = 180


class Chaos:
    def __init__(self, site, broker, database, redis, options):
        if options.forget:  # a job is tracked from its send only if its sender knows the task
            import_module("tests.chaos.tasks")
        self.site, self.options, self.rng = site, options, random.Random(options.seed)
        self.faults = Faults(site, self.rng, broker, database, redis)
        self.sent, self.jobs, self.progress = 0, set(), verdict.Progress(site)
        self.workflows, self.checkouts = Workflows(site, options.seed), resuming.Checkouts(site, options.seed)

    def send(self, count):
        for number in range(self.sent, min(self.sent + count, self.options.jobs)):
            task, route, queues = f"chaos.{self.rng.choice(KINDS)}", {}, [self.site.queue]
            # The copies of a message that an exchange gives to several queues have one record between them.
            has_topics = not (self.site.config["broker"].startswith("sqs") or self.options.forget)
            if has_topics and task == "chaos.unguarded" and self.rng.random() < _THROUGH_THE_EXCHANGE:
                route = {"queue": "orders", "routing_key": "order.paid"}
                queues = [queue["name"] for queue in QUEUES]
            # Celery's delayed delivery would ignore that routing key.
            if self.rng.random() < _SCHEDULED and not (route and self.site.config["is_quorum"]):
                route["countdown"] = countdown(self.site.config, self.rng.uniform(0, 2))
                if self.site.config["is_quorum"]:
                    facts = {"job": number, "queue": self.site.queue, "at": time.monotonic()}
                    ledger.write(self.site.queue, event="delayed", **facts)
            self.faults.send(task, (number, self.options.seed), task_id=str(number), **route)
            self.jobs |= {(number, queue) for queue in queues}
            self.sent += 1
        if not self.options.without:
            self.checkouts.send_up_to(self.sent // _JOBS_TO_A_CHECKOUT)
        if self.site.config["backend"]:
            self.workflows.send_up_to(self.options.workflows * self.sent // self.options.jobs)

    def run(self):
        names = self.options.fault or self.faults.names(self.options.forget)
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
        self.jobs |= verdict.committed(self.site) | self.faults.jobs
        more = _DELAYED_AFTER_A_RESTART * self.site.config["is_quorum"]
        self.wait_until(self.is_over, patience=self.options.patience + more)
        return verdict.report(self.site, self.jobs, self.faults, self.workflows, self.checkouts)

    def is_over(self):
        is_accounted = self.jobs <= self.progress.accounted()
        is_left = (
            verdict.held_keys,
            self.workflows.unfinished,
            self.checkouts.unfinished,
            self.checkouts.held_keys,
        )
        return is_accounted and not any(left() for left in is_left)

    def wait_until(self, condition, patience):
        """Or until no job has run for `patience` seconds."""
        runs, since = None, time.monotonic()
        while time.monotonic() - since < patience:
            time.sleep(0.5)
            self.faults.supervise()
            connection.close()
            self.workflows.requeue()
            self.checkouts.requeue()
            if condition():
                return
            of_jobs = self.progress.runs(with_orders=not self.faults.producer.alive())
            if runs != (runs := of_jobs + self.workflows.runs() + self.checkouts.runs()):
                since = time.monotonic()


def on_broker(name, options):
    print(f"{name}{', which forgets' if options.forget else ''}, seed {options.seed}:", flush=True)
    broker_class, store_class, transport = SETUPS[name]
    if options.visibility_timeout:
        transport = transport | {"visibility_timeout": options.visibility_timeout}
    with store_class() as redis, servers.PostgreSQL() as database:
        with broker_class() if broker_class else nullcontext(redis) as broker:
            settings = {"PARK_AFTER": "200ms", "PROTECT": True, "TASKS": {resuming.TASK: resuming.POLICY}}
            settings |= {"PARKING": options.parking} if options.parking else {}
            settings |= {} if redis is broker else {"REDIS_URL": redis.url}
            settings["OUTBOX"] = ["chaos.order"] * (options.without != "outbox")
            settings[
                "TRACK"
            ] = not options.without  # or else it would catch what another safeguard has let go
            more = {
                "conf": {"broker_transport_options": transport, "task_ignore_result": True},
                "tasks": ["tests.chaos.tasks"],
                "queues": QUEUES,
                "without": options.without,
                "is_quorum": name == "quorum",
            }
            with result_backend(options, redis, broker) as results:
                backend = results and results.url
                with Site(
                    ledger.folder(), broker.url, backend, database.database(), settings, **more
                ) as site:
                    return Chaos(site, broker, database, redis, options).run()


def result_backend(options, redis, broker):
    """Only the workflows have results, which need a plain Redis."""
    if not options.workflows or type(redis) is not servers.Redis or options.without:
        return nullcontext()
    # Beside another broker, a frozen Redis must stop no job. A frozen result backend stops any worker that uses it.
    return nullcontext(redis) if redis is broker or options.forget else servers.Redis()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--workflows", type=int, default=250, help="none with sentinel or cluster")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--broker", choices=SETUPS, help="default: redis, then rabbitmq")
    parser.add_argument(
        "--parking", choices=["redis", "database"], help="where waits and start marks are kept"
    )
    parser.add_argument("--visibility-timeout", type=int, help="in seconds; default: Celery's own")
    parser.add_argument("--fault", action="append", help="only this one, such as 'kill a worker'")
    parser.add_argument("--forget", action="store_true", help="only the run in which servers lose their data")
    parser.add_argument("--without", choices=SAFEGUARDS, help="switch a safeguard off, to see the run fail")
    parser.add_argument("--patience", type=float, default=60, help="seconds with no run before the count")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="retrykit-chaos-") as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="tests.project.settings", RETRYKIT_TEST_LEDGER=folder)
        django.setup()
        brokers = [options.broker] if options.broker else ["redis", "rabbitmq"]
        passed = [on_broker(name, options) for name in brokers]
        if not (options.broker or options.forget or options.fault):
            options.forget = True
            passed += [on_broker(name, options) for name in brokers]
        return passed


if __name__ == "__main__":
    sys.exit(not all(main()))
