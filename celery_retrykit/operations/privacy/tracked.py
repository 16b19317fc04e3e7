"""What an erasure and a change of keys do to the records of tracked jobs."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from celery_retrykit.jobs import tracking
from celery_retrykit.jobs.describing import describe, terms_of
from celery_retrykit.jobs.updates import dump_wait, load_wait
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.own_buffer import write_own_buffer
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.index import DIGITS, INCOMPLETE, About, Wanted
from celery_retrykit.stores.tracked import State
from celery_retrykit.stores.tracked_search import LATE_WRITE, Summary, SummaryFilter
from celery_retrykit.text import SEALED

_LIVE = tuple(state for state in State if not state.has_ended)
_SAMPLE = 20
#: By then, a write that was not late when an erasure began has been committed.
WRITES_ARRIVE_IN = LATE_WRITE + 0.2


def await_buffered_writes(runtime: Runtime, arguments: Sequence[Wanted], is_dry: bool) -> None:
    """After this, each job that has been sent either has its record, or will be erased as that is written."""
    if not (runtime.database and (buffer := tracking.buffer_of(runtime))):
        return
    write_own_buffer(runtime)
    if not is_dry:
        if arguments:
            runtime.database.tracked_search.note_erasure(arguments)
        if not buffer.store.is_in_a_test_case():
            time.sleep(WRITES_ARRIVE_IN)


def candidates(runtime: Runtime, arguments: Sequence[Wanted], opens_all: bool) -> Iterator[Summary]:
    """The records that have these arguments in the index, and those whose messages must be opened to know."""
    assert runtime.database
    store = runtime.database.tracked_search
    yield from store.find(SummaryFilter(terms=tuple((wanted,) for wanted in arguments)))
    live = SummaryFilter(states=_LIVE)
    # The index is of no use for what was encrypted with a key that is not here.
    if opens_all or any(_is_sealed(job.about) for job in islice(store.find(live), _SAMPLE)):
        yield from store.find(live)
    else:
        yield from store.find(replace(live, terms=((Wanted((INCOMPLETE[:DIGITS],)),),)))
        yield from store.find(replace(live, is_unindexed=True))


def _is_sealed(about: About | None) -> bool:
    return about is not None and about.preview.startswith(SEALED)


def encrypt_anew(runtime: Runtime, dry_run: bool) -> Iterator[str]:
    """Encrypt this environment's records with the first key. Yields why, for each with which that cannot be done."""
    if not runtime.database:
        return
    write_own_buffer(runtime)
    store, began = runtime.database.tracked_search, runtime.database.tracked.now()

    def pass_over(since: float) -> Iterator[str]:
        for found in store.find(SummaryFilter()):
            if found.since < since:
                return
            job = None if runtime.scope.is_foreign(found.environment) else found
            try:
                while job and not _encrypt(runtime, job, dry_run):
                    job = next(iter(store.look_up([job.key])), None)
            except UnreadableMessage as error:
                yield str(error)

    yield from pass_over(0)
    # A job that changed its state meanwhile has moved to the front of the list.
    for _ in pass_over(began):
        pass


def _encrypt(runtime: Runtime, job: Summary, dry_run: bool) -> bool:
    """False if the job has moved on since it was read."""
    assert runtime.database
    store, keyring, about = runtime.database.tracked_search, runtime.scope.keyring, job.about
    message = b"" if job.state.has_ended else store.message(job.key)
    envelope = runtime.codec.load(message) if message else None
    if _is_sealed(about):
        raise UnreadableMessage("have a summary that is encrypted with a key that is not here")
    if dry_run or not (about or envelope or job.unconfirmed_wait):
        return True
    if envelope and envelope.is_safe_to_open and runtime.task_named(job.task_name):
        about = describe(runtime, envelope)
    elif about:  # the old terms cannot be converted, so it is found by what its preview shows
        with suppress(ValueError):
            shown = terms_of(json.loads(about.preview or "{}"), runtime.settings.redactor(), keyring)
            about = replace(about, terms=(*shown, *([INCOMPLETE] if envelope else [])))

    def sealed_anew(text: str) -> str:
        parking_key, wait = load_wait(text, keyring)
        return dump_wait(wait, parking_key, keyring)

    waits = {
        "wait": job.wait and sealed_anew(job.wait),
        "unconfirmed_wait": job.unconfirmed_wait and sealed_anew(job.unconfirmed_wait),
    }
    return store.rewrite(replace(job, about=about, **waits), envelope and runtime.codec.dump(envelope))  # type: ignore[arg-type]
