"""The result of an erasure, and how it is told to the person."""

from dataclasses import dataclass, field

from celery_retrykit.text import count_of

_WHY_UNCHECKED = (
    "They were being sent, lack their key here, or are pickles with values that no worker has indexed. "
    "Try again, or call erase() in a task."
)
_MAY_BE_MISSED = (
    "A job that is not tracked may be missed while it is queued or running, or waits on the broker for a retry. "
    "It can run again and get a new row, so erase again once such jobs have ended."
)


@dataclass
class Erased:
    """What an erasure has removed, or would."""

    rows: int = 0
    parked: int = 0
    #: Tracked jobs that have no row and are not parked: those that are queued or running, and those in the history.
    tracked: int = 0
    #: Incidents' samples, entries of logs, and other texts that quoted those jobs.
    texts: int = 0
    #: Jobs that may match, but that could not be opened here or were being sent just then.
    unchecked: int = 0
    #: Jobs that match, but were left because another environment stored them.
    foreign: int = 0
    #: How many of the jobs each task had.
    tasks: dict[str, int] = field(default_factory=dict)
    #: For a dry run: each text that is counted in `texts`, with the name of the place where it is stored.
    quotes: list[str] = field(default_factory=list)
    #: The pauses whose keys are from those jobs. They stay, and go on holding jobs.
    pauses: list[str] = field(default_factory=list)

    @property
    def cautions(self) -> list[str]:
        """Sentences that tell the person what an erasure does not reach."""
        advice = "Resume it when you can, and then erase by its key."
        return [*(f"The pause of {title} stays. {advice}" for title in self.pauses), _MAY_BE_MISSED]

    @property
    def left(self) -> str:
        """What was not erased, and why. Empty if all was."""
        unchecked = (
            f"{count_of(self.unchecked)} could not be checked. {_WHY_UNCHECKED} " if self.unchecked else ""
        )
        foreign = f"Left {count_of(self.foreign)} of another environment, which `erase --any-environment` takes too."
        return (unchecked + (foreign if self.foreign else "")).strip()

    @property
    def is_anything(self) -> bool:
        return bool(self.rows or self.parked or self.tracked or self.texts)

    @property
    def words(self) -> str:
        jobs = f"{count_of(self.rows, 'row')}, {count_of(self.parked, 'parked job')}"
        jobs += f", {count_of(self.tracked, 'tracked job')}" if self.tracked else ""
        return f"{jobs} and {count_of(self.texts, 'other text')}"
