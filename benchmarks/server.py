"""Redis's own CPU for each job, with its sending, in ms; median (lowest to highest) of 5"""

from itertools import pairwise

from benchmarks.cpu import RETRIES, by_name, cost
from benchmarks.harness import OURS, STOCK, plain_redis, say, site_for, spread

JOBS = 1000
#: The workers' module and settings, the task, and how often it fails.
CASES = {
    "a success, stock": (STOCK, {}, "work", 0),
    "a success": (OURS, {}, "work", 0),
    "a success with all five guards": (OURS, {}, "work.all", 0),
    "an attempt of a job that retries": (OURS, {}, "work", RETRIES),
    "the same, parked each time": (OURS, {"PARK_AFTER": 0}, "work", RETRIES),
}


def main() -> None:
    for label, (module, settings, task, failures) in CASES.items():
        with plain_redis() as redis, site_for(module, redis, retrykit=settings) as site:
            worker, totals = site.worker(concurrency=2, loglevel="ERROR"), []
            for _ in range(6):  # the first warms up
                cost(redis, worker, by_name(site, task), JOBS, failures)
                used = redis.client.info("cpu")
                totals.append(1000 * (used["used_cpu_sys"] + used["used_cpu_user"]) / JOBS / (1 + failures))
            say(label, spread([after - before for before, after in pairwise(totals)]))
