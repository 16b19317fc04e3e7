"""worker CPU in all its processes, in ms, for each success and each retry; median (lowest to highest) of 15"""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.harness import OURS, STOCK, cpu_seconds, plain_redis, say, site_for, spread
from tests.support.needs import until
from tests.support.servers import PostgreSQL, Redis
from tests.support.site import Process, Site

ROUNDS, SUCCESSES, RETRIED, RETRIES = 15, 300, 50, 5
GUARDS = ("breaker", "budget", "concurrency", "idempotency", "rate", "all")
BARE, RESULTS, DJANGO = "With no result backend", "With a result backend", "In Django, with the defaults"
SUCCESS, RETRY, AT_ONCE, GUARDED = "success", "retry", "retry with no wait", "added to a success"

Peer = tuple[Process, Callable[[int], object]]


def cost(redis: Redis, worker: Process, send: Callable[[int], object], jobs: int, failures: int) -> float:
    """The milliseconds for each job. The worker is stopped while they are sent, so it never idles."""
    redis.client.delete("done")
    for member in worker.family():
        member.suspend()
    for _ in range(jobs):
        send(failures)
    before = cpu_seconds(worker)
    for member in worker.family():
        member.resume()
    until(lambda: int(redis.client.get("done") or 0) >= jobs, 300)
    time.sleep(0.1)  # the last acknowledgements
    return 1000 * (cpu_seconds(worker) - before) / jobs


def by_name(site: Site, name: str) -> Callable[[int], object]:
    return lambda failures: site.app.send_task(name, (failures,))


def by_dramatiq(broker: RedisBroker, failures: int) -> None:
    broker.enqueue(dramatiq.Message("default", "work", (failures,), {}, {}))


def compare(variant: str) -> None:
    with ExitStack() as stack:
        redis, is_bare = stack.enter_context(plain_redis()), variant == BARE
        database = stack.enter_context(PostgreSQL()).database() if variant == DJANGO else None
        options = {"backend": redis.url if variant == RESULTS else None, "database": database}
        kinds: dict[str, dict[str, Peer]] = defaultdict(dict)
        for name, module in (("retrykit", OURS), ("stock", STOCK)):
            site = stack.enter_context(site_for(module, redis, is_stock=module == STOCK, **options))
            worker = site.worker(concurrency=2, loglevel="WARNING")
            kinds[SUCCESS][name] = kinds[RETRY][name] = worker, by_name(site, "work")
            if is_bare:
                kinds[AT_ONCE][name] = worker, by_name(site, "work.at_once")
            if is_bare and module == OURS:
                kinds[GUARDED] = {guard: (worker, by_name(site, f"work.{guard}")) for guard in GUARDS}
        if is_bare:
            worker = site.spawn("-m", "dramatiq", "benchmarks.dramatiq_tasks", "-p", "2", "-t", "1")
            send = partial(by_dramatiq, RedisBroker(url=redis.url))
            kinds[SUCCESS]["Dramatiq"] = kinds[RETRY]["Dramatiq"] = worker.wait_for("ready for action"), send
        rounds = [one_round(redis, kinds) for _ in range(ROUNDS + 1)][1:]  # the first warms up

    print(f"{variant}:")
    for kind, name in sorted(rounds[0]):
        ratios = (
            ""
            if kind == GUARDED
            else f"; {spread([r[kind, name] / r[kind, 'stock'] for r in rounds])} of stock"
        )
        say(f"  {kind}, {name}", f"{spread([each[kind, name] for each in rounds])} ms{ratios}")


def one_round(redis: Redis, kinds: dict[str, dict[str, Peer]]) -> dict[tuple[str, str], float]:
    costs: dict[tuple[str, str], float] = {}
    for kind, peers in kinds.items():
        for name, peer in random.sample(list(peers.items()), len(peers)):
            if kind == SUCCESS:
                costs[kind, name] = cost(redis, *peer, SUCCESSES, 0)
            elif kind == GUARDED:
                costs[kind, name] = cost(redis, *peer, SUCCESSES, 0) - costs[SUCCESS, "retrykit"]
            else:
                costs[kind, name] = (cost(redis, *peer, RETRIED, RETRIES) - costs[SUCCESS, name]) / RETRIES
    return costs


def protection(with_results: bool) -> None:
    """One module of plain tasks, on a worker with PROTECT and on one without."""
    with ExitStack() as stack:
        redis, peers = stack.enter_context(plain_redis()), []
        for settings in ({"PROTECT": True}, {}):
            site = stack.enter_context(
                site_for(STOCK, redis, backend=redis.url if with_results else None, retrykit=settings)
            )
            peers.append((site.worker(concurrency=2, loglevel="WARNING"), by_name(site, "plain")))
        rounds = [[cost(redis, *peer, 2 * SUCCESSES, 0) for peer in peers] for _ in range(ROUNDS + 1)][1:]
    costs = " and ".join(spread(each) for each in zip(*rounds, strict=True))
    say(
        "  success of a plain task, protected and stock",
        f"{costs} ms; {spread([a / b for a, b in rounds])} of stock",
    )


def main() -> None:
    for variant in (BARE, RESULTS, DJANGO):
        compare(variant)
        if variant != DJANGO:
            protection(variant == RESULTS)
