"""What the benchmarks share. They start their own servers and workers, as the tests do."""

import statistics
from collections.abc import Sequence
from typing import Any

from tests.support import ledger, servers
from tests.support.site import Process, Site

OURS, STOCK = "benchmarks.our_tasks", "benchmarks.stock_tasks"


def plain_redis() -> servers.Redis:
    return servers.Redis("--appendonly", "no")


def large_databases() -> tuple[servers.Server, ...]:
    return servers.PostgreSQL(), servers.MariaDB("--innodb-buffer-pool-size=6G", "--innodb-log-file-size=2G")


def site_for(module: str, redis: servers.Redis, **options: Any) -> Site:
    """A site whose workers import that module alone, so a stock worker has nothing of retrykit's."""
    return Site(ledger.folder(), redis.url, tasks=[module], **options)


def cpu_seconds(process: Process) -> float:
    return sum(sum(member.cpu_times()[:2]) for member in process.family())


def mebibytes(process: Process) -> float:
    return sum(member.memory_full_info().pss for member in process.family()) / 2**20


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the lowest and the highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def say(label: str, text: object) -> None:
    print(f"{label:<61} {text}", flush=True)
