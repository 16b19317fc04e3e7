"""The `retrykit` fixture, which pytest finds by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from celery_retrykit.testing import no_waits, reset_guards, run_task


@dataclass(frozen=True)
class Harness:
    #: The waits that `Retrier` and `@retry` skipped.
    waits: list[float]

    run = staticmethod(run_task)


@pytest.fixture
def retrykit() -> Iterator[Harness]:
    """`retrykit.run(task, ...)` runs a task through its policy; inline retries do not wait."""
    reset_guards()
    with no_waits() as waits:
        yield Harness(waits)
