"""The progress of jobs, as a table with a row for each entry."""

import time
from collections.abc import Iterator

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from celery_retrykit.stores.progress import END_KEPT_FOR, FIRST_LOOK, LAST_RUN, Entry
from celery_retrykit.stores.scope import Scope
from django_retrykit.models import ProgressEntry
from django_retrykit.stores.pruning import PAGE


class DatabaseProgress:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.environment, self.keyring = alias, scope.environment, scope.keyring

    @property
    def _entries(self) -> QuerySet[ProgressEntry]:
        return ProgressEntry.objects.using(self.alias)

    @property
    def _unfinished(self) -> QuerySet[ProgressEntry]:
        return self._entries.filter(environment__in={"", self.environment}, run__lt=LAST_RUN)

    def ping(self) -> None:
        self._entries.filter(id="").update(due=0)

    def read(self, key: str) -> list[Entry]:
        texts = self._entries.filter(job=key).values_list("data", flat=True)
        return [Entry.load(text, self.keyring) for text in texts]

    def put(self, key: str, entry: Entry, replaces: int | None) -> bool:
        try:
            with transaction.atomic(self.alias):
                if replaces is None:
                    self._insert(key, entry, FIRST_LOOK)
                is_written = replaces is None or self._update(key, entry, replaces)
                # After the write, which has waited for any transaction that was ending this job.
                is_kept = is_written and not self._entries.filter(job=key, run__gt=entry.run).exists()
                transaction.set_rollback(not is_kept, self.alias)
        except IntegrityError:
            return False
        return is_kept

    def end(self, key: str, end: Entry) -> None:
        with transaction.atomic(self.alias):
            self._insert(key, end, END_KEPT_FOR, ignore_conflicts=True)
            self._entries.filter(job=key, run__lt=LAST_RUN).delete()

    def remove(self, key: str) -> None:
        self._entries.filter(job=key).delete()

    def due(self, limit: int) -> list[str]:
        due = self._unfinished.filter(due__lte=time.time()).order_by("due").values_list("job", flat=True)
        return list(dict.fromkeys(due[:limit]))

    def look_again(self, key: str, seconds: float) -> None:
        self._unfinished.filter(job=key).update(due=time.time() + seconds)

    def unfinished(self) -> Iterator[str]:
        keys, last = self._unfinished.order_by("job").values_list("job", flat=True).distinct(), ""
        while page := list(keys.filter(job__gt=last)[:PAGE]):
            yield from page
            last = page[-1]

    def encrypt_anew(self, key: str) -> None:
        for id_, text in self._entries.filter(job=key).values_list("id", "data"):
            self._entries.filter(id=id_, data=text).update(
                data=Entry.load(text, self.keyring).dump(self.keyring)
            )

    def expired(self) -> QuerySet[ProgressEntry]:
        return self._entries.filter(due__lte=time.time(), run=LAST_RUN)

    def _insert(self, key: str, entry: Entry, seconds: float, ignore_conflicts: bool = False) -> None:
        row = ProgressEntry(
            key + entry.slot,
            key,
            entry.run,
            self.environment,
            time.time() + seconds,
            entry.dump(self.keyring),
        )
        self._entries.bulk_create([row], ignore_conflicts=ignore_conflicts)

    def _update(self, key: str, entry: Entry, replaces: int) -> bool:
        old = self._entries.filter(id=key + entry.slot, run=replaces, run__lte=entry.run)
        return bool(old.update(run=entry.run, due=time.time() + FIRST_LOOK, data=entry.dump(self.keyring)))
