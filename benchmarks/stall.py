"""healthy jobs a second while a store is frozen for 40 s, and ten other jobs a second need it"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness import OURS, plain_redis, say, site_for
from benchmarks.waiting import seconds_to_stop
from tests.support import servers
from tests.support.needs import until
from tests.support.site import Site

FROZEN_FOR, SETTLING, FAILING_A_SECOND = 40, 5, 10


@contextmanager
def traffic(site: Site, broker: servers.Redis, failing_task: str) -> Iterator[list[object]]:
    """Keeps the queue from running dry. Yields the failing jobs that it has sent."""
    stopped, failing = threading.Event(), []

    def send() -> None:
        started = time.monotonic()
        while not stopped.wait(0.01):
            if len(failing) < FAILING_A_SECOND * (time.monotonic() - started):
                failing.append(site.app.send_task(failing_task))
            for _ in range(20 * (broker.client.llen(site.queue) < 100)):
                site.app.send_task("work", (0,))

    (thread := threading.Thread(target=send)).start()
    try:
        yield failing
    finally:
        stopped.set()
        thread.join()


def pace(broker: servers.Redis, seconds: float) -> float:
    before = int(broker.client.get("done") or 0)
    time.sleep(seconds)
    return (int(broker.client.get("done")) - before) / seconds


def measure(name: str, failing_task: str) -> None:
    with plain_redis() as broker, plain_redis() as redis, servers.PostgreSQL() as database:
        options = {"database": database.database(), "retrykit": {"REDIS_URL": redis.url}}
        with site_for(OURS, broker, **options) as site:
            usual_stop = seconds_to_stop(site.worker(concurrency=2, loglevel="CRITICAL"))
            worker = site.worker(concurrency=2, loglevel="CRITICAL")
            with traffic(site, broker, failing_task) as failing:
                time.sleep(SETTLING)
                usual = pace(broker, 15)
                with (database if name == "PostgreSQL" else redis).frozen():
                    time.sleep(SETTLING)
                    frozen = pace(broker, FROZEN_FOR - SETTLING)
                    stop = seconds_to_stop(worker)
            site.worker(concurrency=2, loglevel="CRITICAL")
            stores = site.runtime.parking
            until(lambda: len(site.rows()) + sum(s.count() for s in stores) >= len(failing), 120)
            if failing_task == "give_up":
                until(lambda: len(site.rows()) == len(failing), 120)
    say(f"{name}: usual, and after the first 5 s", f"{usual:.0f}, {frozen:.0f}: {frozen / usual:.0%}")
    say(f"{name}: shutdown while it is frozen", f"{stop:.1f} s, against {usual_stop:.1f} s when idle")
    say(f"{name}: failing jobs, all with a row or parked after", len(failing))


def main() -> None:
    measure("PostgreSQL", "give_up")
    measure("Redis", "put_off")
