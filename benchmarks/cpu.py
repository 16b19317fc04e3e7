"""worker CPU in all its processes, in ms, for each success and each retry; median (lowest to highest) of 15"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.harness import OURS, STOCK, cpu_seconds, plain_redis, say, site_for, spread
from tests.support.needs import until
from tests.support.servers import Redis
from tests.support.site import Process, Site

ROUNDS, SUCCESSES, RETRIED, RETRIES = 15, 300, 50, 5
GUARDS = ("breaker", "budget", "concurrency", "idempotency")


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


def compare(with_results: bool) -> None:
    with ExitStack() as stack:
        redis = stack.enter_context(plain_redis())
        peers = {}
        for name, module in (("retrykit", OURS), ("stock", STOCK)):
            site = stack.enter_context(site_for(module, redis, backend=redis.url if with_results else None))
            peers[name] = site.worker(concurrency=2, loglevel="WARNING"), by_name(site, "work")
            if module == OURS and not with_results:
                guarded = {guard: (peers[name][0], by_name(site, f"work.{guard}")) for guard in GUARDS}
        if not with_results:
            worker = site.spawn("-m", "dramatiq", "benchmarks.dramatiq_tasks", "-p", "2", "-t", "1")
            peers["Dramatiq"] = (
                worker.wait_for("ready for action"),
                partial(by_dramatiq, RedisBroker(url=redis.url)),
            )
        success, retry = defaultdict(list), defaultdict(list)
        for number in range(ROUNDS + 1):
            for name, peer in (peers if with_results else peers | guarded).items():
                once = cost(redis, *peer, SUCCESSES if number else 100, 0)
                again = cost(redis, *peer, RETRIED if number else 20, RETRIES) if name in peers else once
                if number:  # the first round warms up
                    success[name].append(once)
                    retry[name].append((again - once) / RETRIES)

    print("With a result backend:" if with_results else "With no result backend:")
    for what, costs in (("success", success), ("retry", retry)):
        for name in peers:
            ratios = [ours / theirs for ours, theirs in zip(costs[name], costs["stock"], strict=True)]
            say(f"  {what}, {name}", f"{spread(costs[name])} ms; {spread(ratios)} of stock")
    for guard in () if with_results else GUARDS:
        added = [
            with_it - without for with_it, without in zip(success[guard], success["retrykit"], strict=True)
        ]
        say(f"  added to a success by {guard}", f"{spread(added)} ms")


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
    for with_results in (False, True):
        compare(with_results)
        protection(with_results)
