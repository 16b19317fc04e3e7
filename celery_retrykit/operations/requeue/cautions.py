"""What a person should know before requeueing these rows, though the requeue would work."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from celery_retrykit.jobs.describing import may_open, pause_keys
from celery_retrykit.jobs.signatures import policy_named
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.activity import by_whom
from celery_retrykit.operations.arguments import redactor_for
from celery_retrykit.operations.controls.fields import in_words_until
from celery_retrykit.operations.controls.pauses import pauses
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import Pause
from celery_retrykit.stores.failures import Row, Status

#: Only the first of these rows are looked at.
MOST_ROWS = 100
_MOST_RECOVERIES = 3


def of_rows(runtime: Runtime, rows: Sequence[Row]) -> list[str]:
    recovered = [row for row in rows if row.status == Status.RECOVERED][:_MOST_RECOVERIES]
    return [*(_of_a_recovery(runtime, row) for row in recovered), *of_pauses(runtime, rows[:MOST_ROWS])]


def _of_a_recovery(runtime: Runtime, row: Row) -> str:
    answers = [each.get("message", "") for each in row.history if each["event"] == Status.RECOVERED]
    answer = redactor_for(runtime, row).text("".join(answers[-1:]))
    return (
        f"recover() has answered for {row.task_name}[{row.task_id}] already. {answer}{'. ' if answer else ''}"
        "A requeue does the task's own work as well."
    )


def of_pauses(runtime: Runtime, rows: Iterable[Row]) -> list[str]:
    """A sentence for each pause that holds any of these jobs, or would once they are sent."""
    left, holding = [each for each in pauses(runtime) if each.is_on], list[Pause]()
    for row in rows if left else ():
        keys = partial(keys_of_row, runtime, row)
        holding += (each for each in left if each.names(row.task_name) and each.covers(keys))
        left = [each for each in left if each not in holding]
    mask = runtime.settings.redactor().text
    return [
        f"The pause of {mask(each.title)}, set {by_whom(each.by)}, holds such jobs {in_words_until(each)}."
        for each in holding
    ]


def keys_of_row(runtime: Runtime, row: Row) -> set[str]:
    """Of a message that only a worker may open, no more than its part is known."""
    with suppress(UnreadableMessage):
        envelope = runtime.codec.load(runtime.need_failures().message(row.job_id))
        args, kwargs, _ = envelope.payload(may_open(runtime, envelope))
        return pause_keys(runtime, policy_named(runtime, row.task_name), envelope, args, kwargs)
    return {row.part or ""}
