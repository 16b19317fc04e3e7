"""Retries, late successes and give-ups over time, for the console and `report`."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.trends import GIVE_UP, LAST_ATTEMPT, RETRY, this_hour

MOST_HOURS = 30 * 24


@dataclass
class Counts:
    retries: int = 0
    give_ups: int = 0
    #: The jobs that succeeded after retrying, by the attempt at which they did.
    by_attempt: dict[int, int] = field(default_factory=dict)

    @property
    def succeeded_after_retry(self) -> int:
        return sum(self.by_attempt.values())

    @property
    def attempts_in_words(self) -> str:
        pairs = sorted(self.by_attempt.items())
        return ", ".join(
            f"{n:,} at {attempt}{' or later' if attempt == LAST_ATTEMPT else ''}" for attempt, n in pairs
        )

    def add(self, kind: int, count: int) -> None:
        if kind == RETRY:
            self.retries += count
        elif kind == GIVE_UP:
            self.give_ups += count
        else:
            self.by_attempt[kind] = self.by_attempt.get(kind, 0) + count


def first_hour(seconds: float) -> int:
    """Of the span that ends with this hour."""
    if (hours := max(math.ceil(seconds / 3600), 1)) > MOST_HOURS:
        raise RequeueError("Trends are kept for 30 days.")
    return this_hour() + 1 - hours


def by_task(runtime: Runtime, since: int) -> dict[str, Counts]:
    """The most troubled first."""
    found: defaultdict[str, Counts] = defaultdict(Counts)
    for (task, kind), count in (runtime.trends.by_task(since) if runtime.trends else {}).items():
        found[task].add(kind, count)
    return dict(sorted(found.items(), key=lambda item: (-item[1].give_ups, -item[1].retries, item[0])))


def by_hour(runtime: Runtime, since: int, task: str | None = None) -> dict[int, Counts]:
    """For every hour from then to now."""
    found = {hour: Counts() for hour in range(since, this_hour() + 1)}
    for (hour, kind), count in (runtime.trends.by_hour(since, task) if runtime.trends else {}).items():
        found.get(hour, Counts()).add(kind, count)
    return found
