"""Reading and ending what a job has stored in order to resume, from outside its run."""

import time
from collections.abc import Iterable

from celery_retrykit.messages.header import Header
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.progress import LAST_RUN, Entry, Kind


def entries_of(runtime: Runtime, header: Header) -> list[Entry]:
    """Those from which the job would resume, in the order in which they were written."""
    stored = runtime.progress.read(header.identity) if runtime.progress else []
    by_slot = {entry.slot: entry for entry in stored if entry.kind != Kind.END}
    by_slot |= {entry.slot: entry for entry in still_unsaved(header, by_slot)}
    return sorted(by_slot.values(), key=lambda entry: entry.number)


def still_unsaved(header: Header, by_slot: dict[str, Entry]) -> list[Entry]:
    """The entries in the job's message that nothing has overtaken."""
    return [entry for entry, replaces in header.unsaved if replaces == run_of(by_slot.get(entry.slot))]


def run_of(entry: Entry | None) -> int | None:
    return entry.run if entry else None


def latest_state(header: Header, entries: Iterable[Entry]) -> str:
    """The header's, unless a run that it does not know of has saved another."""
    newer = [(e.run, e.number, e.state) for e in entries if e.state is not None and e.run > header.saved]
    return max(newer)[2] if newer else header.state


def interrupted_step(entries: Iterable[Entry]) -> Entry | None:
    """A step that must run only once, and has begun without ending."""
    return next((entry for entry in entries if entry.kind == Kind.BEGUN), None)


def end(runtime: Runtime, header: Header) -> None:
    """Delete the entries of a job that will not run again. A copy that is still running stops at its next write."""
    if runtime.progress:
        runtime.progress.end(
            header.identity,
            Entry(kind=Kind.END, run=LAST_RUN, job=header.job, generation=header.generation, at=time.time()),
        )


def end_if_any(runtime: Runtime, header: Header) -> None:
    """It never raises, since the leader deletes what is left."""
    try:
        if runtime.progress and (header.saved or runtime.progress.read(header.identity)):
            end(runtime, header)
    except Exception as error:
        report_failure("Cannot delete the steps of a job that has ended; the leader will", error)
