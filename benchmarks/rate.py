"""the rate guard, with two workers of four processes"""

import time
from collections import Counter

from benchmarks.guards import Stage, stage_for
from benchmarks.harness import OURS, say
from tests.support import ledger
from tests.support.needs import until

#: A quota that no worker here reaches, for the task that has no rate.
UNGUARDED = 100_000


def received() -> Counter[str]:
    return Counter(id_ for path in ledger.folder().glob("*.deliveries") for id_ in path.read_text().split())


def deliver(stage: Stage, quota: int, jobs: int, keys: int = 1) -> str:
    """The partner refuses a call if that key has made `quota` in the last second."""
    stage.reset()
    stage.redis.delete("calls")
    before = received()
    workers = [worker.family()[0] for worker in stage.site.processes]
    for worker in workers:  # or the sender's pace would be the limit
        worker.suspend()
    for number in range(jobs):
        stage.send(f"quota.{quota}", f"p{number * keys // jobs}", quota)
    for worker in workers:
        worker.resume()
    until(lambda: stage.count("done", "exhausted") >= jobs or time.sleep(0.2), 600)
    times = sorted(map(float, stage.redis.lrange("calls", 0, -1)))
    deliveries = received() - before
    pace = (len(times) - 1) / (times[-1] - times[0])
    use = f"{pace:.0f} a second" + (
        f", {pace / quota:.1%} of the quota" if keys == 1 and quota != UNGUARDED else ""
    )
    return (
        f"{stage.count('refused')} answered 429; {use}; "
        f"{deliveries.total() / jobs:.2f} deliveries a job, and at most {max(deliveries.values())}"
    )


def main() -> None:
    with stage_for(OURS, "benchmarks.deliveries") as stage:
        say("2,000 jobs at 20 a second", deliver(stage, 20, 2000))
        for _ in range(3):
            say("5,000 jobs with no guard", deliver(stage, UNGUARDED, 5000))
            say("5,000 jobs at 500 a second", deliver(stage, 500, 5000))
        say("20,000 jobs for 10,000 keys, each at 1 a second", deliver(stage, 1, 20_000, 10_000))
