"""What a worker says of itself in the list of dispatchers. It gives ages, so a wrong clock does no harm."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

STATUS_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class RunningJob:
    task_id: str
    task_name: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    #: Celery's name for it, such as celery@web1.
    name: str
    version: str
    celery_version: str
    pool: str
    queues: list[str]
    slots: int
    slots_in_use: int
    #: A worker with many slots lists only some: those that run for too long, and then the oldest.
    running: list[RunningJob]
    #: By queue, the jobs that it has fetched and has not begun.
    prefetched: dict[str, int]
    alive_for: float
    #: The seconds since it last began a job.
    began_nothing_for: float
    #: The seconds for which its main loop has not turned, though it had no reason to wait.
    silent_for: float
    is_stopping: bool
    has_lost_broker: bool


_adapter = TypeAdapter(WorkerStatus)


def dump_status(status: WorkerStatus) -> dict[str, Any]:
    return {"v": STATUS_FORMAT, **_adapter.dump_python(status)}


def load_statuses(stored: list[dict[str, Any] | None]) -> list[WorkerStatus]:
    """By name. The `dispatch` command has none, and one of a later format is left out."""
    found = (_adapter.validate_python(each) for each in stored if each and each["v"] <= STATUS_FORMAT)
    return sorted(found, key=lambda status: status.name)
