"""an inline call that succeeds, in microseconds; median (lowest to highest) of 9"""

import timeit

import tenacity

from benchmarks.harness import say, spread
from celery_retrykit import retry

CALLS = 20_000


def work() -> int:
    return 1


def main() -> None:
    peers = {
        "retrykit": retry({"max_attempts": 3})(work),
        "tenacity": tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(0.5))(work),
    }
    rounds = [
        {name: timeit.timeit(call, number=CALLS) / CALLS * 1e6 for name, call in peers.items()}
        for _ in range(9)
    ]
    for name in peers:
        say(name, spread([times[name] for times in rounds]))
    say("retrykit / tenacity", spread([times["retrykit"] / times["tenacity"] for times in rounds]))
