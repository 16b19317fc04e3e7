"""Taking a Scrub through the stores that may quote a job."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from celery_retrykit.guards.breaker_status import BreakerList
from celery_retrykit.jobs import chord_counts, chords
from celery_retrykit.jobs.control_snapshots import update_snapshot
from celery_retrykit.operations.controls.breakers import title_of
from celery_retrykit.operations.requeue.auto_requeue import Watch
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.activity import Action
from celery_retrykit.stores.alerts import Alert, AlertState
from celery_retrykit.stores.batches import Batch
from celery_retrykit.stores.chords import Part, UnreadableRecord
from celery_retrykit.stores.control_cache import Control, Override, Pause
from celery_retrykit.stores.controls import Record
from celery_retrykit.stores.scrubbing import Scrub

_ALL = 1_000_000
_PLACES: dict[type[Record], str] = {
    AlertState: "Alerts",
    Watch: "Auto-requeue",
    Pause: "Pauses",
    Override: "Policies",
}


def apply(runtime: Runtime, scrub: Scrub) -> None:
    for step in (_actions, _batches, _controls, _breakers, _chords):
        step(runtime, scrub)
    if runtime.database:
        runtime.database.scrub(scrub)


def _actions(runtime: Runtime, scrub: Scrub) -> None:
    keyring = runtime.scope.keyring

    def change(action: Action) -> Action:
        subject, detail = keyring.open(action.subject), keyring.open(action.detail)
        new = scrub.title(subject), scrub.remark(detail)
        if not scrub.note("Activity", (subject, detail), new):
            return action
        return replace(action, subject=keyring.seal(new[0]), detail=keyring.seal(new[1]))

    if runtime.activity:
        runtime.activity.rewrite(change)


def _batches(runtime: Runtime, scrub: Scrub) -> None:
    def changed(old: Batch) -> Batch:
        note = scrub.error(old.note) if "failed again" in old.note else old.note
        return replace(old, title=scrub.title(old.title), note=note, last_error=scrub.error(old.last_error))

    store = runtime.batches
    for listed in store.latest(_ALL):
        texts = ((each.title, each.note, each.last_error) for each in (listed, changed(listed)))
        if scrub.note("Batches", *texts):
            while old := store.get(listed.id):
                new = changed(old)
                store.set_last_error(new.id, runtime.scope.keyring.seal(new.last_error))
                if store.save(new):
                    break


def _breakers(runtime: Runtime, scrub: Scrub) -> None:
    @cache
    def change(name: str, key: str) -> str | None:
        new = scrub.breaker_key(name, key)
        return new if scrub.note("Breakers", [title_of(name, key)], [title_of(name, new)]) else None

    if runtime.redis_guards:
        BreakerList(runtime.redis_guards.breaker).rewrite_keys(change)


def _chords(runtime: Runtime, scrub: Scrub) -> None:
    store, keyring = chords.store_of(runtime), runtime.scope.keyring
    for group_id in store.with_parts():
        for name, text in (store.parts(group_id, succeeded=True) | store.parts(group_id, False)).items():
            with suppress(UnreadableRecord):
                part = Part.load(text, keyring)
                is_to_go = part.task_id and scrub.drops(part.task_id, _named_values(runtime, part))
                new = part._replace(task_id="", result=None) if is_to_go else part
                if scrub.note("Results kept for chords", [part.task_id], [new.task_id]):
                    store.rewrite(group_id, name, text, new.dump(keyring))
                    if is_to_go and part.result and (chord := store.get(group_id)):
                        chords.block(runtime, chord, "The result of a member of its chord was erased.")
                        if chords.is_kept(runtime):
                            with unless_down(
                                "Cannot remove an erased result from Celery's count of its chord"
                            ):
                                chord_counts.forget(runtime.app.backend, group_id)


def _named_values(runtime: Runtime, part: Part) -> Mapping[str, Any]:
    """A result is matched as keyword arguments are, if it is a mapping in JSON."""
    is_json = part.result and part.result.startswith("application/json ")
    result = runtime.codec.load_result(part.result) if part.result and is_json else None
    return result if isinstance(result, dict) else {}


def _controls(runtime: Runtime, scrub: Scrub) -> None:
    controls = runtime.need_controls()
    for cls, place in _PLACES.items():
        for old in controls.all(cls):
            current = old if scrub.note(place, _texts(old), _texts(_changed(old, scrub))) else None
            while current:
                current = None if controls.save(_changed(current, scrub)) else controls.get(cls, old.id)
    if not scrub.is_dry:
        update_snapshot(runtime)


def _texts(record: Record) -> list[str]:
    if isinstance(record, AlertState):
        return [record.subject, *(text for alert in record.alerts for text in (alert.title, alert.detail))]
    if isinstance(record, Watch):
        return [record.title, record.waits_for]
    return [record.reason] if isinstance(record, Control) else []


def _changed(record: Record, scrub: Scrub) -> Record:
    """The record with its texts scrubbed. A pause keeps its key, since it would hold other jobs without it."""
    if isinstance(record, AlertState):
        kind = "breaker " if record.about == "breaker" else ""
        subject = scrub.title(kind + record.subject).removeprefix(kind)

        def changed(alert: Alert) -> Alert:
            title = (
                alert.title if subject == record.subject else f"{alert.title.partition(': ')[0]}: {subject}"
            )
            detail = "" if record.ref in scrub.fingerprints else scrub.error(alert.detail)
            return replace(alert, title=title, detail=detail)

        return record.but(subject=subject, alerts=tuple(map(changed, record.alerts)))
    if isinstance(record, Watch):
        part = scrub.title(record.title).removeprefix(record.task)[1:-1] if record.part else ""
        return record.but(part=part, waits_for=scrub.title(record.waits_for))
    return record.but(reason=scrub.remark(record.reason)) if isinstance(record, Control) else record
