"""The returns to chords that this process has not written yet: those of a large chord, and any in an outage."""

import os
import threading
from contextlib import suppress

from celery_retrykit.log import warn_rarely
from celery_retrykit.outages import is_outage
from celery_retrykit.worker.workflows.chord_returns import Returns

_WRITE_EVERY = 0.5
#: A process writes so many of a chord's results at once, and the rest in batches.
_WRITTEN_AT_ONCE = 20
_MOST_CHORDS, _MOST_RETURNS = 1000, 100_000


class Backlog:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._seen: dict[str, int] = {}
        self._waiting: list[Returns] = []
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None

    def is_large(self, group_id: str) -> bool:
        """Count one more return to this chord."""
        if len(self._seen) > _MOST_CHORDS:
            self._seen = {}
        seen = self._seen[group_id] = self._seen.get(group_id, 0) + 1
        return seen > _WRITTEN_AT_ONCE

    def add(self, returns: Returns) -> None:
        with self._lock:
            self._waiting.append(returns)
            del self._waiting[:-_MOST_RETURNS]
            if self._timer is None:
                timer = threading.Timer(_WRITE_EVERY, self.write)
                timer.name, timer.daemon = "retrykit: chords", True
                with suppress(RuntimeError):  # the interpreter is shutting down
                    timer.start()
                    self._timer = timer

    def settle(self, returns: Returns, can_be_carried: bool = False) -> None:
        """Now, or else later. If the job's message can carry the return through an outage, the outage is raised."""
        try:
            if not returns.settle():
                self.add(returns)
        except Exception as error:  # the member has ended, and Celery would take this for its failure
            warn_rarely("Cannot store a chord's progress now; it is tried again", error)
            try:
                # While a part is unwritten, the record cannot lead anyone else to send the body. Celery's
                # error can wait, since it may be for a member that has succeeded since.
                if not is_outage(error) or (returns.unwritten and returns.results is not None):
                    returns.follow_celery()
            except Exception as problem:
                warn_rarely("Cannot send or fail the body of a chord now", problem)
            if is_outage(error):
                if can_be_carried and not returns.has_sent:
                    raise
                self.add(returns)

    def write(self, **_: object) -> None:
        with self._writing:
            with self._lock:
                waiting, self._waiting, self._timer = self._waiting, [], None
            merged: dict[object, Returns] = {}
            for returns in waiting:
                is_plain = returns.unwritten and not (returns.has_verdict or returns.is_requeued)
                first = merged.setdefault(returns.ahead.group_id if is_plain else id(returns), returns)
                if first is not returns:
                    first.unwritten += returns.unwritten
            for returns in merged.values():
                self.settle(returns)


backlog = Backlog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=backlog.start_afresh)
