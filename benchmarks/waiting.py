"""a worker with 100,000 retries waiting, each for 50 minutes"""

import time

from benchmarks.harness import OURS, STOCK, mebibytes, plain_redis, say, site_for, spread
from tests.support.needs import until
from tests.support.servers import Redis
from tests.support.site import Process, Site

JOBS = 100_000


def fail_once(site: Site, redis: Redis, jobs: int) -> None:
    redis.client.delete("done")
    with site.app.producer_or_acquire() as producer:
        for _ in range(jobs):
            site.app.send_task("wait", producer=producer)
    until(lambda: int(redis.client.get("done") or 0) >= jobs or time.sleep(0.2), 1800)


def fresh_job_ms(site: Site, redis: Redis) -> float:
    redis.client.delete("started")
    sent = time.time()
    site.app.send_task("fresh")
    return 1000 * (float(until(lambda: redis.client.get("started"), 900)) - sent)


def seconds_to_stop(worker: Process) -> float:
    started = time.monotonic()
    worker.process.terminate()
    worker.process.wait(900)
    return time.monotonic() - started


def scheduled() -> None:
    with plain_redis() as redis, site_for(STOCK, redis, retrykit={"PROTECT": True}) as site:
        worker, sizes = site.worker(concurrency=2, loglevel="ERROR"), []
        for jobs in (500, JOBS):
            wanted = site.runtime.parking[0].count() + jobs
            for _ in range(jobs):
                site.app.send_task("fresh", countdown=86400)
            until(lambda wanted=wanted: site.runtime.parking[0].count() == wanted or time.sleep(0.2), 1800)
            sizes.append(mebibytes(worker))
        say("protected, with as many first ETAs: growth of the worker", f"{sizes[1] - sizes[0]:.1f} MiB")


def main() -> None:
    scheduled()
    for name, module in (("retrykit", OURS), ("stock", STOCK)):
        with plain_redis() as redis, site_for(module, redis) as site:
            idle_stop = seconds_to_stop(site.worker(concurrency=2, loglevel="ERROR"))
            worker = site.worker(concurrency=2, loglevel="ERROR")
            fail_once(site, redis, 500)
            fresh_job_ms(site, redis)
            before = mebibytes(worker)
            fail_once(site, redis, JOBS)
            fresh_job_ms(site, redis)
            say(f"{name}: growth of the worker", f"{mebibytes(worker) - before:.0f} MiB")
            say(
                f"{name}: a fresh job starts after",
                f"{spread([fresh_job_ms(site, redis) for _ in range(9)], 0)} ms",
            )
            say(f"{name}: shutdown", f"{seconds_to_stop(worker):.1f} s, against {idle_stop:.1f} s when idle")
            site.worker(concurrency=2, loglevel="ERROR")
            say(f"{name}: a fresh job after a restart starts after", f"{fresh_job_ms(site, redis):.0f} ms")
