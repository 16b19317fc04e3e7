"""The outbox, which is the table of parked jobs as a sender's transaction uses it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from django.db import DatabaseError, connections, transaction
from django.db.models import Count, Min, QuerySet

from celery_retrykit.stores.outbox import TransactionCannotWrite
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.turns import NewTurn
from django_retrykit.models import ParkedJob
from django_retrykit.stores.parking import DatabaseParking
from django_retrykit.stores.turns import DatabaseTurns


class DatabaseOutbox:
    def __init__(self, parking: DatabaseParking, turns: DatabaseTurns) -> None:
        self.parking, self.turns, self.alias, self.ping = parking, turns, parking.alias, parking.ping

    @property
    def _jobs(self) -> QuerySet[ParkedJob]:
        return ParkedJob.objects.using(self.alias)

    def add(self, job: Parked, wait: float, turn: NewTurn | None = None) -> None:
        connection: Any = connections[self.alias]
        is_manual = not connection.in_atomic_block
        if is_manual and connection.vendor == "sqlite" and not connection.connection.in_transaction:
            connection.connection.execute("BEGIN")  # or the end of the savepoint would commit
        try:
            # This is a savepoint, so that an error leaves the transaction usable.
            with transaction.atomic(self.alias):
                self.parking.park(job, wait)
                if turn:
                    self.turns.add_uncommitted(turn)
        except DatabaseError as error:
            # The caller must hear of it if the transaction is lost, or if nothing will tell of its commit.
            if is_manual or connection.needs_rollback:
                raise
            raise TransactionCannotWrite(str(error)) from error

    def take_out(self, jobs: Sequence[Parked], send: Callable[[], int]) -> None:
        # The removal comes first, and its locks keep dispatchers away. It is committed once the jobs are sent.
        with transaction.atomic(self.alias):
            sent = send() if self.parking.withdraw(jobs) == len(jobs) else 0
            transaction.set_rollback(sent < len(jobs), self.alias)
        if 0 < sent < len(jobs):
            self.parking.remove(jobs[:sent])

    def unsent(self) -> tuple[int, float | None]:
        found = self._jobs.filter(unsent_since__lte=time.time()).aggregate(
            count=Count("unsent_since"), oldest=Min("unsent_since")
        )
        return found["count"], found["oldest"]

    def unsent_among(self, task_ids: Sequence[str]) -> set[str]:
        unsent = self._jobs.filter(unsent_since__isnull=False, task_id__in=task_ids)
        return set(unsent.values_list("task_id", flat=True))
