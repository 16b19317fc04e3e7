"""The progress of a job that runs in its caller. It stays in memory, unless the job goes on elsewhere or gets a row."""

from collections.abc import Callable, Iterable

from celery_retrykit.sending.transactions import transactions
from celery_retrykit.stores.progress import Entry, ProgressStore


class LocalProgress:
    #: The seconds between two saves of a loop's place.
    saves_every = 1.0

    def __init__(self, entries: Iterable[Entry] = (), is_in_a_transaction: bool = False) -> None:
        """`is_in_a_transaction` says that the caller, and not the job, has opened one."""
        self.is_in_a_transaction = is_in_a_transaction
        self._entries = {entry.slot: entry for entry in entries}
        #: By slot, for each atomic step: tells whether its transaction was rolled back.
        self._rollbacks: dict[str, Callable[[], bool]] = {}

    def read(self, key: str = "") -> list[Entry]:
        undone = {slot for slot, is_rolled_back in self._rollbacks.items() if is_rolled_back()}
        return [entry for slot, entry in self._entries.items() if slot not in undone]

    def put(self, key: str, entry: Entry, replaces: int | None) -> bool:
        self._entries[entry.slot] = entry
        self._rollbacks.pop(entry.slot, None)
        if entry.is_atomic:
            self._rollbacks[entry.slot] = transactions().watch_for_rollback()
        return True

    def after_write(self, entry: Entry) -> None:
        """The entry is stored, and an atomic step's transaction has ended."""

    def copy_to(self, store: ProgressStore, key: str) -> None:
        store.remove(key)
        for entry in sorted(self.read(), key=lambda entry: entry.run):
            store.put(key, entry, None)
