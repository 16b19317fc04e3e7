"""an idle worker of two processes with 50 queues on Redis, and how soon it starts a job"""

import random
import time
from contextlib import ExitStack

from benchmarks.harness import OURS, STOCK, cpu_seconds, plain_redis, say, site_for, spread
from tests.support.servers import Redis
from tests.support.site import Site

QUEUES, WATCHED_FOR, JOBS = [f"queue{number}" for number in range(49)], 30, 60
ROUTES = {
    "the same queue as the last": lambda number: {},
    "another queue": lambda number: {"queue": QUEUES[number % len(QUEUES)]},
    "another priority": lambda number: {"priority": 3 * (number % 4)},
}


def start_ms(site: Site, redis: Redis, route: dict[str, object]) -> float:
    redis.client.delete("started")
    sent = time.time()
    site.app.send_task("fresh", **route)
    time.sleep(random.uniform(0.05, 0.1))  # asking at once would take a core from the worker
    while not (started := redis.client.get("started")):
        time.sleep(0.05)
    return 1000 * (float(started) - sent)


def main() -> None:
    with ExitStack() as stack:
        peers = {}
        for name, module in (("retrykit", OURS), ("stock", STOCK)):
            redis = stack.enter_context(plain_redis())
            site = stack.enter_context(site_for(module, redis))
            peers[name] = site, redis, site.worker(concurrency=2, queues=QUEUES, loglevel="WARNING")
        for what, route in ROUTES.items():
            rounds = [[start_ms(*peer[:2], route(n)) for peer in peers.values()] for n in range(JOBS + 4)][4:]
            for name, times in zip(peers, zip(*rounds, strict=True), strict=True):
                say(f"{name}: a job on {what} starts after", f"{spread(times, 1)} ms")
        before = {
            name: (cpu_seconds(worker), redis.client.info()) for name, (_, redis, worker) in peers.items()
        }
        time.sleep(WATCHED_FOR)
        for name, (_, redis, worker) in peers.items():
            (cpu, old), new = before[name], redis.client.info()
            gained = {
                key: (new[key] - old[key]) / WATCHED_FOR
                for key in new
                if key.startswith(("total_", "used_cpu")) and "human" not in key
            }
            say(
                f"{name}: idle, the worker's share of a core",
                f"{(cpu_seconds(worker) - cpu) / WATCHED_FOR:.2%}",
            )
            say(f"{name}: idle, Redis's", f"{gained['used_cpu_sys'] + gained['used_cpu_user']:.2%}")
            say(
                f"{name}: idle, commands a second, with those in scripts",
                f"{gained['total_commands_processed']:.0f}",
            )
