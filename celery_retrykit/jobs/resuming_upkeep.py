"""The leader's duties for progress and turns. They finish what a killed process, or a deleted row, has left behind."""

import time

from celery_retrykit.jobs import turns
from celery_retrykit.jobs.whereabouts import Sighting, Where, where_are
from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.progress import ProgressStore, UnreadableProgress

_PAGE = 200
_DAY = 86400.0
#: The progress of a job of which there is no trace is kept for this long, since the job may be on the broker.
_KEPT_IF_UNKNOWN = 31 * _DAY
#: A turn that has changed more recently than this is left to the process that is working on it.
_SETTLES_IN = 5.0
#: A turn behind which nobody waits is looked at only once it is this old.
_ALONE_FOR = 600.0


def review_progress(runtime: Runtime, store: ProgressStore) -> float:
    sightings: dict[str, Sighting] = {}
    for key in (due := store.due(_PAGE)):
        store.look_again(key, _DAY)
        try:
            if last := max(store.read(key), key=lambda entry: (entry.run, entry.number), default=None):
                sightings[key] = Sighting(last.job, last.task_id, last.at)
            else:
                store.remove(key)
        except UnreadableProgress as error:
            warn_rarely("Cannot check whether a job's stored steps are still needed, so they are kept", error)
    for (key, seen), where in zip(sightings.items(), where_are(runtime, [*sightings.values()]), strict=True):
        if where is Where.ENDED or (where is Where.UNKNOWN and time.time() - seen.at > _KEPT_IF_UNKNOWN):
            store.remove(key)
    return 0.2 if due else 60.0


class TurnReview:
    """Goes round the lines. It removes a first turn whose job is over, and wakes one that nobody has woken."""

    def __init__(self, runtime: Runtime, database: Database) -> None:
        self.runtime, self.store, self._last_line = runtime, database.turns, ""

    def __call__(self) -> float:
        page, now = self.store.lines(self._last_line, _PAGE), time.time()
        firsts = (
            self.store.first(line.name) for line in page if line.turns > 1 or now - line.since > _ALONE_FOR
        )
        settled = [turn for turn in firsts if turn and now - turn.changed > _SETTLES_IN]
        places = where_are(self.runtime, [Sighting(turn.job, turn.task_id, turn.changed) for turn in settled])
        for turn, where in zip(settled, places, strict=True):
            # A job that gave up and has no row any more has had its row deleted.
            is_over = where in (Where.ENDED, Where.SET_ASIDE) or (where is Where.UNKNOWN and turn.cause)
            if is_over:
                self.store.remove(turn.id)
            if turn.line and (is_over or not turn.has_begun or turn.cause):
                turns.wake_first(self.runtime, turn.line)
        self._last_line = page[-1].name if page else ""
        return 1.0 if page else 5.0
