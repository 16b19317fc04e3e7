"""Writing this process's updates at once, so that it finds the jobs which it has just sent."""

from celery_retrykit.jobs.tracking import buffer_of
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.transactions import transactions


def write_own_buffer(runtime: Runtime) -> None:
    """The updates never join the caller's transaction: its rollback would lose them, and its locks stop workers."""
    if not (runtime.database and (buffer := buffer_of(runtime))):
        return
    store = buffer.store
    if runtime.database.alias in transactions().open() and not store.is_in_a_test_case():
        assert runtime.detached.database
        store = runtime.detached.database.tracked
    with unless_down("Cannot store the jobs that this process has just sent, so a search may miss them"):
        buffer.write(store)
