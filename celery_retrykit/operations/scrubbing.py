"""Taking a Scrub through the stores that may quote a job."""

from dataclasses import replace

from celery_retrykit.guards.breaker_status import BreakerList
from celery_retrykit.operations.auto_requeue import Watch
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.activity import Action
from celery_retrykit.stores.alerts import Matter
from celery_retrykit.stores.controls import Record
from celery_retrykit.stores.orders import Order, Override, Pause
from celery_retrykit.stores.scrubbing import Scrub

_ALL = 1_000_000


def apply(runtime: Runtime, scrub: Scrub) -> int:
    """Returns how many texts it has changed, or would."""
    count = sum(each(runtime, scrub) for each in (_actions, _batches, _controls))
    if runtime.redis_guards and not scrub.is_dry:
        BreakerList(runtime.redis_guards.breaker).rewrite_keys(
            lambda key: scrub.title(f"[{key}]")[1:-1], scrub.is_for_all
        )
    return count + (runtime.database.scrub(scrub) if runtime.database else 0)


def _actions(runtime: Runtime, scrub: Scrub) -> int:
    keyring, count = runtime.scope.keyring, 0

    def change(action: Action) -> Action:
        nonlocal count
        subject, detail = keyring.open(action.subject), keyring.open(action.detail)
        new = scrub.title(subject), scrub.remark(detail)
        count += (is_changed := new != (subject, detail))
        if scrub.is_dry or not (is_changed or scrub.is_for_all):
            return action
        return replace(action, subject=keyring.seal(new[0]), detail=keyring.seal(new[1]))

    if runtime.activity:
        runtime.activity.rewrite(change)
    return count


def _batches(runtime: Runtime, scrub: Scrub) -> int:
    store, count = runtime.batches, 0
    for batch_id in [batch.id for batch in store.latest(_ALL)]:
        while old := store.get(batch_id):
            note = scrub.error(old.note) if "failed again" in old.note else old.note
            new = replace(
                old, title=scrub.title(old.title), note=note, last_error=scrub.error(old.last_error)
            )
            if scrub.is_dry or (new == old and not scrub.is_for_all):
                break
            store.set_last_error(batch_id, runtime.scope.keyring.seal(new.last_error))
            if store.save(new):
                break
        count += old is not None and new != old
    return count


def _controls(runtime: Runtime, scrub: Scrub) -> int:
    controls, count = runtime.need_controls(), 0
    for cls in (Matter, Watch, Pause, Override):
        for old in controls.all(cls):
            count += _changed(old, scrub) != old
            current: Record | None = old
            while current and not scrub.is_dry and (scrub.is_for_all or _changed(current, scrub) != current):
                current = None if controls.save(_changed(current, scrub)) else controls.get(cls, old.id)
    return count


def _changed(record: Record, scrub: Scrub) -> Record:
    """A pause keeps its key, without which it would hold other jobs."""
    if isinstance(record, Matter):
        detail = (lambda _: "") if record.ref in scrub.fingerprints else scrub.error
        alerts = tuple(replace(a, title=scrub.title(a.title), detail=detail(a.detail)) for a in record.alerts)
        return record.but(subject=scrub.title(record.subject), alerts=alerts)
    if isinstance(record, Watch):
        return record.but(part=scrub.title(f"[{record.part}]")[1:-1], waits_for=scrub.title(record.waits_for))
    return record.but(reason=scrub.remark(record.reason)) if isinstance(record, Order) else record
