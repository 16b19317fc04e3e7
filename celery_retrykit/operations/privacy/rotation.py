"""Encrypting everything anew with the first key. Each job is one step, so it can be stopped and run again."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.describing import describe
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.operations import activity
from celery_retrykit.operations.privacy import scrubbing, tracked
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import ROW_FORMAT, Row, RowFilter
from celery_retrykit.stores.index import INCOMPLETE
from celery_retrykit.stores.parking import ParkingStore
from celery_retrykit.stores.progress import UnreadableProgress
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.waiting.parking import describe_parked

DONE, CURRENT = "encrypted anew", "needed nothing"


def rotate(runtime: Runtime, by: str = "", dry_run: bool = False) -> Iterator[str]:
    """Encrypt each job with the first key. The outcome for each is DONE, CURRENT, or why it could not be done."""
    if not runtime.scope.keyring:
        raise PolicyError("is empty, so there is no key to encrypt with.", "ENCRYPTION_KEYS", "RETRYKIT")
    counts: Counter[str] = Counter()
    parked = (_parked(runtime, store, key, dry_run) for store in runtime.parking for key in store.keys(""))
    failed = (_row(runtime, row, dry_run) for row in runtime.need_failures().find(RowFilter()))
    for steps in (parked, failed, tracked.encrypt_anew(runtime, dry_run), _progress(runtime, dry_run)):
        for outcome in steps:
            counts[outcome] += 1
            yield outcome
    if not dry_run:
        scrubbing.apply(runtime, Scrub(is_for_all=True))
        activity.note(
            runtime,
            by,
            "rotated",
            f"the encryption to the key {runtime.scope.keyring.id}",
            f"Jobs: {counts[DONE]:,}",
        )


def _parked(runtime: Runtime, store: ParkingStore, key: str, dry_run: bool) -> str:
    if (job := store.peek(key)) is None:
        return "were being sent just then" if store.keys(key) else CURRENT
    if runtime.codec.has_current_key(job.message):
        return CURRENT
    if runtime.scope.is_foreign(job.environment):
        return f"belong to the environment {job.environment!r}"
    try:
        envelope = runtime.codec.load(job.message)
    except UnreadableMessage as error:
        return str(error)
    if not dry_run:
        about = describe_parked(runtime, envelope, job.kind) if _can_index(runtime, envelope) else None
        store.rewrite(replace(job, message=runtime.codec.dump(envelope), about=about))
    return DONE


def _row(runtime: Runtime, row: Row, dry_run: bool) -> str:
    store, seen = runtime.need_failures(), row
    message = store.message(row.job_id)
    if row.reason == Reason.ERASED or (
        row.key_id == runtime.scope.keyring.id and runtime.codec.has_current_key(message)
    ):
        return CURRENT
    if row.format_version > ROW_FORMAT:
        return "were stored by a later release"
    if runtime.scope.is_foreign(row.environment):
        return f"belong to the environment {row.environment!r}"
    try:
        envelope = runtime.codec.load(message)
    except UnreadableMessage as error:
        return str(error)

    def step(row: Row) -> Row | None:
        if row.revision != seen.revision:  # its message may have changed too
            return None
        if not _can_index(runtime, envelope):
            return replace(row, part=None, terms=())  # a worker will
        about = describe(runtime, envelope, row.error_text, row=row)
        is_edited = any(event["event"] == "edited" for event in row.history)
        return row.described(replace(about, terms=about.terms + ((INCOMPLETE,) if is_edited else ())))

    if dry_run or rows.change(store, row.job_id, step, runtime.codec.dump(envelope)):
        return DONE
    return _row(runtime, again, dry_run) if (again := store.get(row.job_id)) else CURRENT


def _progress(runtime: Runtime, dry_run: bool) -> Iterator[str]:
    """Yields why, for each job whose steps and loops cannot be encrypted anew."""
    if (store := runtime.progress) is None:
        return
    for key in store.unfinished():
        try:
            store.read(key) if dry_run else store.encrypt_anew(key)
        except UnreadableProgress as error:
            yield str(error)


def _can_index(runtime: Runtime, envelope: Envelope) -> bool:
    return envelope.is_safe_to_open and runtime.task_named(envelope.task_name) is not None
