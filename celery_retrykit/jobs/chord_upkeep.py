"""The leader's duty for chords: it deletes the records that nothing needs, and finds chords that wait for nothing."""

import time
from dataclasses import replace
from itertools import chain

from celery import states

from celery_retrykit.jobs import chord_counts, chords
from celery_retrykit.log import warn_rarely
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.chords import PAGE, Chord, UnreadableRecord
from celery_retrykit.stores.failures import CANCELLED, RowFilter, Status
from celery_retrykit.stores.tracked import State, record_key
from celery_retrykit.stores.tracked_search import SummaryFilter

_HOUR, _DAY = 3600.0, 86400.0
_EVERY = 5.0


def review_chords(runtime: Runtime) -> float:
    store, done = chords.store_of(runtime), 0
    for group_id in store.due(time.time()):
        try:
            if chord := store.get(group_id):
                _review(runtime, chord)
                done += 1
        except UnreadableRecord as error:
            warn_rarely("Cannot check whether a chord can still finish; it is checked again later", error)
    return 0 if done == PAGE else _EVERY


def _review(runtime: Runtime, chord: Chord) -> None:
    if chord.is_sent:
        _remove_unless_needed(runtime, chord)
        return
    store, backend, now = chords.store_of(runtime), runtime.app.backend, time.time()
    is_counted = not chord.is_reported and chord_counts.header_of(backend, chord.group_id).size is not None
    if not (is_counted or chord.is_reported) and _has_begun(runtime, chord):
        _note_sent_by_celery(runtime, chord)
        return
    if is_counted and runtime.is_worker and now - chord.idle_since < 3 * chords.FIRST_LOOK:
        chords.copy_celerys_count(runtime, backend, chord)
    if (returned := sum(store.count(chord.group_id))) != chord.returned:
        chord = replace(chord, returned=returned, idle_since=now)
    patience = _patience_with(runtime, chord, is_counted)
    is_overdue = now - chord.idle_since >= patience
    if (is_overdue or patience < _DAY) and _is_awaited(runtime, chord):
        chord = replace(chord, idle_since=now)
    elif is_overdue:
        if chord.obstacle or _has_begun(runtime, chord):
            store.delete(chord)
        else:
            chords.block(runtime, chord, _why_it_stands(runtime, chord))
        return
    elif why := _discard_in(runtime, chord):
        chords.block(runtime, chord, why)
        return
    wait = min(max(now - chord.idle_since, chords.FIRST_LOOK), _HOUR) if patience else _HOUR
    store.save(replace(chord, due=now + wait))


def _remove_unless_needed(runtime: Runtime, chord: Chord) -> None:
    """While a member has a row, it can be requeued, and must find that the body has been sent."""
    store = chords.store_of(runtime)
    if chord.is_troubled and any(chords.rows_of(runtime, chord.group_id, ())):
        store.clear(chord.group_id)
        store.save(replace(chord, due=time.time() + _DAY))
    else:
        store.delete(chord)


def _note_sent_by_celery(runtime: Runtime, chord: Chord) -> None:
    store, now = chords.store_of(runtime), time.time()
    if store.save(replace(chord, is_sent=True, claimed_at=now, obstacle="", layout=None, due=now + _HOUR)):
        store.clear(chord.group_id)
        chords.unblock(runtime, chord.group_id)


def _patience_with(runtime: Runtime, chord: Chord, is_counted: bool) -> float:
    """For how many seconds it may stand still, with no job that could still return to it."""
    if chord.obstacle and chord.is_reported:
        return 0.0
    expires: float = runtime.app.backend.prepare_expires(None) or 31 * _DAY
    if not (is_counted or chord.is_reported or chord.obstacle) and time.time() < chord.sent_at + expires:
        # Celery's count is gone too early to have expired. Results that were not written yet went with it.
        return 1.5 * chords.FIRST_LOOK  # two looks, since a job's record may be written late
    return max(expires, _DAY)


def _why_it_stands(runtime: Runtime, chord: Chord) -> str:
    if chords.store_of(runtime).count(chord.group_id)[0] == chord.members:
        return "All the members of its chord have succeeded, but the process that was to send it has stopped."
    return "The results of some members of its chord are missing, and no job is left that would bring them."


def _discard_in(runtime: Runtime, chord: Chord) -> str:
    """Whoever discards a pickled job cannot read which chords wait for it. Rows in Redis have no index to ask."""
    may_have_one = runtime.database and chord.is_troubled and not chord.obstacle
    row = next(chords.rows_of(runtime, chord.group_id, (Status.DISCARDED,)), None) if may_have_one else None
    return chords.why_not(row.task_name) if row and row.state != CANCELLED else ""


def _has_begun(runtime: Runtime, chord: Chord) -> bool:
    """Whether there is any trace of a job for the body."""
    if runtime.app.backend.get_state(chord.task_id) in (states.STARTED, states.RETRY, states.SUCCESS):
        return True
    own = runtime.need_failures().find(RowFilter(ids=(chord.task_id,)))
    if any(row.reason != Reason.NEVER_RAN and row.failed_at.timestamp() > chord.sent_at for row in own):
        return True
    key = record_key(chord.task_id, runtime.scope.environment)
    tracked = runtime.database.tracked_search.look_up([key]) if runtime.database else []
    return any(job.since > chord.sent_at for job in tracked)


def _is_awaited(runtime: Runtime, chord: Chord) -> bool:
    """Whether a job of the chord may still return, or its body's row still needs the record to say why not."""
    wanted, body = chords.member_of(runtime, chord.group_id), chords.row_of_body(runtime, chord.group_id)
    open_rows = (Status.FAILED, Status.REQUEUED, CANCELLED)
    if body and body.status == Status.FAILED:
        return True
    if any(row.state in open_rows for row in chords.rows_of(runtime, chord.group_id, ())):
        return True
    pages = (
        page for store in runtime.parking for digits in wanted.digits for page in store.with_term(digits)
    )
    if any(job.about and wanted.is_among(job.about.terms) for job in chain.from_iterable(pages)):
        return True
    under_way = SummaryFilter(terms=((wanted,),), states=tuple(each for each in State if not each.has_ended))
    return bool(runtime.database and any(runtime.database.tracked_search.find(under_way)))
