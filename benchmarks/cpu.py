"""worker CPU in all its processes, in ms, for each success and each retry; median (lowest to highest) of 7"""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.harness import OURS, STOCK, cpu_seconds, plain_redis, say, site_for, spread
from celery_retrykit import RetryTask
from tests.support.needs import until
from tests.support.servers import PostgreSQL, Redis
from tests.support.site import Process, Site

ROUNDS, SUCCESSES, RETRIED, RETRIES = 7, 1000, 100, 5
GUARDS = ("breaker", "budget", "concurrency", "idempotency", "rate", "all")
SUCCESS, RETRY, AT_ONCE, GUARDED = "success", "retry", "retry with no wait", "added to a success"
PLAIN = "success of a plain protected task"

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
    time.sleep(0.25)  # the last acknowledgements, and the last records
    return 1000 * (cpu_seconds(worker) - before) / jobs


def by_name(site: Site, name: str) -> Callable[[int], object]:
    return lambda failures: site.app.send_task(name, (failures,))


def by_dramatiq(broker: RedisBroker, failures: int) -> None:
    broker.enqueue(dramatiq.Message("default", "work", (failures,), {}, {}))


def work(failures: int) -> None:
    """What a sender knows of the workers' tasks."""


def tell_the_sender(site: Site) -> None:
    """A sender that does not know a task leaves each job's summary to the worker."""
    site.app.task(name="work", base=RetryTask, shared=False, lazy=False)(work)
    site.app.task(name="work.plain", shared=False, lazy=False)(work)


def compare(in_django: bool, with_results: bool) -> None:
    with ExitStack() as stack:
        redis, is_bare = stack.enter_context(plain_redis()), not (in_django or with_results)
        server = stack.enter_context(PostgreSQL()) if in_django else None
        kinds: dict[str, dict[str, Peer]] = defaultdict(dict)
        # The last site's settings are this process's, so the one whose sends are tracked comes last.
        for name in ("stock", "untracked", "tracked") if in_django else ("stock", "retrykit"):
            options = {
                "backend": redis.url if with_results else None,
                "database": server and server.database(),
            }
            if name != "stock":
                options["retrykit"] = {"PROTECT": True, "TRACK": name == "tracked"}
            module = STOCK if name == "stock" else OURS
            site = stack.enter_context(site_for(module, redis, is_stock=name == "stock", **options))
            if name == "tracked":
                tell_the_sender(site)
            worker = site.worker(concurrency=2, loglevel="WARNING")
            kinds[SUCCESS][name] = kinds[RETRY][name] = worker, by_name(site, "work")
            if not with_results:
                kinds[PLAIN][name] = worker, by_name(site, "work.plain")
            if is_bare:
                kinds[AT_ONCE][name] = worker, by_name(site, "work.at_once")
            if is_bare and module == OURS:
                kinds[GUARDED] = {guard: (worker, by_name(site, f"work.{guard}")) for guard in GUARDS}
        if is_bare:
            worker = site.spawn("-m", "dramatiq", "benchmarks.dramatiq_tasks", "-p", "2", "-t", "1")
            send = partial(by_dramatiq, RedisBroker(url=redis.url))
            kinds[SUCCESS]["Dramatiq"] = kinds[RETRY]["Dramatiq"] = worker.wait_for("ready for action"), send
        rounds = [one_round(redis, kinds) for _ in range(ROUNDS + 1)][1:]  # the first warms up

    print(
        f"{'In Django' if in_django else 'Without Django'}, with {'a' if with_results else 'no'} result backend:"
    )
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
            if kind in (SUCCESS, PLAIN):
                costs[kind, name] = cost(redis, *peer, SUCCESSES, 0)
            elif kind == GUARDED:
                costs[kind, name] = cost(redis, *peer, SUCCESSES, 0) - costs[SUCCESS, "retrykit"]
            else:
                costs[kind, name] = (cost(redis, *peer, RETRIED, RETRIES) - costs[SUCCESS, name]) / RETRIES
    return costs


def main() -> None:
    for in_django, with_results in product((False, True), repeat=2):
        compare(in_django, with_results)
