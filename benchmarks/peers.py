"""tracked jobs beside procrastinate, which keeps each job in PostgreSQL; two processes each, and 5 rounds"""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import procrastinate

from benchmarks.cpu import work
from benchmarks.harness import OURS, cpu_seconds, plain_redis, say, server_cpu, site_for, spread
from benchmarks.outbox import nothing
from benchmarks.tracking import write_all
from celery_retrykit import RetryTask
from tests.support import servers
from tests.support.needs import until
from tests.support.site import Process, Site

ROUNDS, JOBS, SINGLE_JOBS = 5, 2000, 40
#: procrastinate's workers run this many jobs at once each, on threads.
CONCURRENCIES = (1, 8)


class Peer(NamedTuple):
    workers: list[Process]
    send: Callable[[], object]
    send_fresh: Callable[[], object]
    after_sending: Callable[[], object] = lambda: None


class Round(NamedTuple):
    jobs_a_second: float
    ms_in_the_workers: float
    ms_in_postgresql: float
    ms_in_redis: float


def ours(site: Site) -> Peer:
    task, fresh = (
        site.app.task(name=name, base=RetryTask, shared=False, lazy=False)(body)
        for name, body in (("work", work), ("fresh", nothing))
    )
    worker = site.worker(concurrency=2, loglevel="WARNING")
    return Peer([worker], lambda: task.delay(0), fresh.delay, lambda: write_all(site))


def theirs(site: Site, concurrency: int, stack: ExitStack) -> Peer:
    address = "host={HOST} port={PORT} user={USER} dbname={NAME}".format(**site.config["database"])
    app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector(conninfo=address))
    stack.enter_context(app.open()).schema_manager.apply_schema()
    command = ("-m", "procrastinate", "--app", "benchmarks.procrastinate_tasks.app", "--log-level", "warning")
    workers = [site.spawn(*command, "worker", "--concurrency", str(concurrency)) for _ in range(2)]
    task, fresh = app.configure_task("work"), app.configure_task("fresh")
    return Peer(workers, lambda: task.defer(failures=0), fresh.defer)


def one_round(peer: Peer, redis: servers.Redis, database: servers.PostgreSQL) -> Round:
    """The workers are stopped while the jobs are sent. The servers' time includes the sending."""
    redis.client.delete("done")
    members = [member for worker in peer.workers for member in worker.family()]

    def used() -> list[float]:
        return [sum(map(cpu_seconds, peer.workers)), server_cpu(database), server_cpu(redis)]

    for member in members:
        member.suspend()
    before = used()
    for _ in range(JOBS):
        peer.send()
    peer.after_sending()
    began = time.monotonic()
    for member in members:
        member.resume()
    until(lambda: time.sleep(0.02) or int(redis.client.get("done") or 0) >= JOBS, 120)
    took = time.monotonic() - began
    time.sleep(0.5)  # until the last ends are written
    return Round(JOBS / took, *(1000 * (new - old) / JOBS for old, new in zip(before, used(), strict=True)))


def start_ms(peer: Peer, redis: servers.Redis) -> float:
    redis.client.delete("started")
    sent = time.time()
    peer.send_fresh()
    time.sleep(random.uniform(0.05, 0.1))
    return 1000 * (float(until(lambda: redis.client.get("started"), 20, peer.workers[0].log)) - sent)


def main() -> None:
    for concurrency in (*CONCURRENCIES, None):
        with ExitStack() as stack:
            redis, database = stack.enter_context(plain_redis()), stack.enter_context(servers.PostgreSQL())
            site = stack.enter_context(site_for(OURS, redis, database=database.database()))
            peer = theirs(site, concurrency, stack) if concurrency else ours(site)
            starts = [start_ms(peer, redis) for _ in range(SINGLE_JOBS + 5)][5:]
            rounds = [one_round(peer, redis, database) for _ in range(ROUNDS)]
        print(f"procrastinate, {concurrency} at once in each process:" if concurrency else "retrykit:")
        for name, values in zip(Round._fields, zip(*rounds, strict=True), strict=True):
            say(f"  {name.replace('_', ' ')}", spread(values, 0 if name == "jobs_a_second" else 2))
        say("  ms from the send to the start", spread(starts, 1))
