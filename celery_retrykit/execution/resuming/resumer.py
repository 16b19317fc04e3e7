"""What is behind a context's `step`, `each` and `save`, for one run."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

from celery_retrykit.execution.resuming import steps, values
from celery_retrykit.execution.resuming.journal import Journal
from celery_retrykit.execution.resuming.loops import Loop
from celery_retrykit.execution.resuming.sources import source_of
from celery_retrykit.execution.resuming.steps import Step
from celery_retrykit.messages.header import dump_state
from celery_retrykit.policy.errors import brief
from celery_retrykit.policy.outcomes import StateError
from celery_retrykit.policy.resuming import StepError
from celery_retrykit.stores.progress import Entry, Kind

_LONGEST_NAME = 200
#: Every run reads all that its job has stored.
_MOST_NAMES, _MOST_BYTES = 10_000, 16 * 2**20


class JobResumer:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        #: The steps and loops that this run has come to, by name.
        self._used: dict[str, Step | Loop] = {}
        self._loops: list[Loop] = []
        self._bytes = 0

    @property
    def step_key(self) -> str:
        if (key := steps.current_key.get()) is None:
            raise RuntimeError("context.step_key can be read only inside a step's function.")
        return key

    @property
    def is_stopping(self) -> bool:
        return self.journal.job.mode.is_stopping()

    def step(self, name: str, function: Callable[[], Any], once: bool, atomic: bool) -> Any:
        step = self._new_step(name, function, once)
        if atomic:
            step.refuse_unless_it_can_be_atomic()
        if done := step.begin():
            return self._result_of(done)
        return self._result_of(step.run_atomically(function) if atomic else step.run(function))

    async def astep(self, name: str, function: Callable[[], Awaitable[Any]], once: bool) -> Any:
        step = self._new_step(name, function, once)
        if done := step.begin():
            return self._result_of(done)
        with step.running():
            result = await function()
        return self._result_of(step.finish(result))

    def each(self, name: str, items: Any) -> Iterator[Any]:
        self._check_name(name)
        try:
            if self.journal.is_in_own_transaction():
                raise StepError(
                    f"The loop {name!r} is inside a transaction, whose rollback would undo items that count as done. "
                    "Open a transaction for each item instead."
                )
            loop = self._used[name] = Loop(self.journal, name, source_of(items), self._state)
        except StepError as error:
            self.journal.stop(error)
        self._loops = [*(each for each in self._loops if not each.entry.is_finished), loop]
        return iter(loop)

    def save(self) -> None:
        journal = self.journal
        journal.open()
        try:
            state = dump_state(journal.context.known_state)
        except StateError as error:
            journal.stop(error)
        for loop in self._open_loops():  # or the state would have items that the loop then repeats
            loop.stage()
        if state != journal.saved_state:
            journal.stage(Entry(kind=Kind.STATE, state=state, done=self._runs_that_have_saved()))
        journal.flush()

    def catch_up(self) -> None:
        journal = self.journal
        if not (journal.job.mode.progress or journal.job.runtime.progress):
            journal.context.is_behind = False
            return
        with suppress(Exception):  # in the body it interrupts instead, so this is a handler or a listener
            journal.load()

    def close(self) -> None:
        """The body is left. The job's code may still have the iterator of a loop, which would keep that open."""
        for loop in self._loops:
            loop.leave()

    def refuse_other_arguments(self) -> None:
        """For a retry that changes them. A loop's place would then be taken for one among other items."""
        if loop := next((entry for entry in self.journal.stored.values() if entry.kind == Kind.LOOP), None):
            problem = (
                f"self.retry() has changed the arguments of a job that has begun the loop {loop.name!r}."
            )
            self.journal.ending = self.journal.ending or StepError(f"{problem} Send a new job instead.")

    def results(self) -> dict[str, Any]:
        done = (entry for entry in self.journal.stored.values() if entry.kind == Kind.DONE)
        return {entry.name: values.load(entry.value) for entry in done}

    def _new_step(self, name: str, function: object, once: bool) -> Step:
        self._check_name(name)
        if not callable(function):
            problem = f"The step {name!r} needs a function, and got a {type(function).__name__}."
            self.journal.stop(StepError(f"{problem} Write `lambda:` before the call."))
        step = self._used[name] = Step(self.journal, name, once, self._changed_state)
        return step

    def _check_name(self, name: str) -> None:
        self.journal.open()
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            problem = f"{brief(name)} cannot name a step or a loop. Give one line of up to {_LONGEST_NAME} characters."
        elif (used := self._used.get(name)) and not (isinstance(used, Step) and used.has_failed):
            problem = (
                f"The name {name!r} is used twice in one run. In a loop, put the item's id into the name."
            )
        elif len(self._used) >= _MOST_NAMES or self._bytes > _MOST_BYTES:
            problem = (
                f"A job can have {_MOST_NAMES:,} steps and loops, with {_MOST_BYTES // 2**20} MiB of results in all. "
                "For many items, use one loop with no step for each, or send a job for each."
            )
        else:
            return
        self.journal.stop(StepError(problem))

    def _result_of(self, done: Entry) -> Any:
        self._bytes += len(done.value)
        return values.load(done.value)

    def _runs_that_have_saved(self) -> int:
        """With this one, since the job was sent or requeued."""
        journal = self.journal
        last = journal.stored.get(Entry(kind=Kind.STATE).slot)
        is_current = last is not None and last.generation == journal.job.header.generation
        return last.done + (last.run != journal.run) if last and is_current else 1

    def _open_loops(self) -> list[Loop]:
        return [loop for loop in self._loops if loop.is_open]

    def _state(self) -> str | None:
        """None if it cannot be stored. That is an error only for a job that needs it stored."""
        with suppress(StateError):
            return dump_state(self.journal.context.known_state)
        return None

    def _changed_state(self) -> str | None:
        """For a step. Inside a loop, the state is saved only together with the loop's place."""
        state = None if self._open_loops() else self._state()
        return None if state == self.journal.saved_state else state
