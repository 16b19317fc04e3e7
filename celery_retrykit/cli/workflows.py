"""A job's workflow, as `show` and `jobs` print it."""

from typing import Any

from celery_retrykit.operations.workflows.consequences import Consequences
from celery_retrykit.operations.workflows.drawing import Drawing, as_data, as_lines
from celery_retrykit.operations.workflows.members import Member, Members
from celery_retrykit.runtime import Runtime


class Shown:
    def __init__(self, runtime: Runtime, this: Member | None) -> None:
        drawing = Drawing(Members(runtime, this)) if this else None
        self.drawing = drawing if drawing and drawing.is_worth_showing else None

    def lines(self) -> list[str]:
        """Empty for a job that stands alone."""
        return [*as_lines(self.drawing.boxes), "", *_sentences(self.drawing)] if self.drawing else []

    def as_json(self) -> dict[str, Any] | None:
        if not self.drawing:
            return None
        return {"steps": as_data(self.drawing.boxes), "notes": _sentences(self.drawing)}


def _sentences(drawing: Drawing) -> list[str]:
    consequences = Consequences(drawing.members)
    command = (
        f"To requeue all its failed jobs: retrykit requeue --workflow {drawing.members.this.job.task_id}"
    )
    hints = [command] if consequences.are_others_failed else []
    return [*drawing.notes, *consequences.so_far(), *consequences.of_each_action(), *hints]
