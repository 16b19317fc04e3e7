"""The marks of erased jobs, so that no copy that is still on its way gets a row. They are kept beside the rows."""

from celery_retrykit.messages.header import tie
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import Counters

#: The seconds for which a copy is known.
KEPT_FOR = 30 * 86400.0


def _marks(runtime: Runtime) -> Counters | None:
    return runtime.database.counters if runtime.database else runtime.counters


def mark(runtime: Runtime, task_id: str) -> None:
    if task_id and (marks := _marks(runtime)):
        marks.put([f"erased:{tie(task_id)}"], 1, KEPT_FOR)


def is_erased(runtime: Runtime, task_id: str) -> bool:
    return bool((marks := _marks(runtime)) and marks.present([f"erased:{tie(task_id)}"]))
