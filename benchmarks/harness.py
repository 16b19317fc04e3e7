"""What the benchmarks share. They start their own servers and workers, as the tests do."""

import statistics
from collections.abc import Sequence
from typing import Any

import psutil

from tests.support import ledger, servers
from tests.support.site import Process, Site

OURS, STOCK = "benchmarks.our_tasks", "benchmarks.stock_tasks"


def plain_redis() -> servers.Redis:
    return servers.Redis("--appendonly", "no")


def large_databases() -> tuple[servers.Server, ...]:
    return servers.PostgreSQL(), servers.MariaDB("--innodb-buffer-pool-size=6G", "--innodb-log-file-size=2G")


def site_for(module: str, broker: servers.Server, **options: Any) -> Site:
    """A site whose workers import that module and one plain task, so a stock worker has nothing of retrykit's."""
    return Site(ledger.folder(), broker.url, tasks=[module, "benchmarks.plain_task"], **options)


def cpu_seconds(process: Process) -> float:
    return sum(sum(member.cpu_times()[:2]) for member in process.family())


def server_cpu(server: servers.Server) -> float:
    """With that of its children, also of those that have ended."""
    main = psutil.Process(server.process.pid)
    return sum(main.cpu_times()[:4]) + sum(sum(each.cpu_times()[:2]) for each in main.children())


def mebibytes(process: Process) -> float:
    return sum(member.memory_full_info().pss for member in process.family()) / 2**20


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the lowest and the highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def say(label: str, text: object) -> None:
    print(f"{label:<61} {text}", flush=True)
