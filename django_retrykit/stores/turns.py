"""The turns of ordered jobs, as a table. No lock on it outlasts a short transaction of retrykit's own.

The statements that every ordered job needs are plain SQL, since the ORM takes longer to build one than the database
takes to run it.
"""

import time
from collections.abc import Sequence
from typing import Any

from django.db import IntegrityError, connections, transaction
from django.db.models import Count, Min, Q, QuerySet

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.turns import HOLDER, Line, NewTurn, StoredTurn
from django_retrykit.models import Turn
from django_retrykit.stores.clock import DatabaseNow
from django_retrykit.stores.parking import DatabaseParking

#: The place of a turn whose transaction has not been seen to commit. It stands behind all others.
_NO_PLACE = 1e300
#: A finished turn is kept for this many seconds.
_KEPT_FOR = 3600.0
_TABLE = Turn._meta.db_table
_COLUMNS = ("id", "line", "job", "task_id", "parked_as", "begun_line", "cause", "changed")
#: Not "IS NOT NULL", for which PostgreSQL may read the whole index of the lines until it has statistics.
_IS_IN_A_LINE = "line <> ''"
_FIRST = "WHERE line = %s ORDER BY place, number LIMIT 1"
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM {_TABLE}"


class DatabaseTurns:
    def __init__(self, parking: DatabaseParking) -> None:
        self.parking, self.alias, self.environment = parking, parking.alias, parking.scope.environment

    @property
    def _turns(self) -> QuerySet[Turn]:
        return Turn.objects.using(self.alias)

    def ping(self) -> None:
        self._turns.filter(id="").update(changed=0)

    def add(self, turn: NewTurn) -> None:
        self.give_places([turn.line])
        self._insert(turn, DatabaseNow())

    def add_with_message(self, turn: NewTurn, job: Parked, wait: float) -> None:
        self.give_places([turn.line])
        with transaction.atomic(self.alias):
            self.parking.park(job, wait)
            self._insert(turn, DatabaseNow())

    def add_uncommitted(self, turn: NewTurn) -> None:
        """In the sender's transaction. It only inserts, so it waits for no other transaction."""
        self._insert(turn, _NO_PLACE)

    def give_places(self, lines: Sequence[str]) -> None:
        # Those of other senders too. They have committed already, so they must not end up behind this one's.
        unplaced = self._turns.filter(place=_NO_PLACE).order_by("number").values_list("number", flat=True)
        if numbers := list(unplaced.filter(line__in=set(lines))):
            with transaction.atomic(self.alias):
                # The time is read once they are locked, so it is later than that of whoever had them before.
                locked = list(unplaced.filter(number__in=numbers).select_for_update())
                self._turns.filter(number__in=locked).update(place=DatabaseNow())

    def get(self, turn_id: str) -> StoredTurn | None:
        return self._one("WHERE id = %s", turn_id)

    def first(self, line: str) -> StoredTurn | None:
        return self._one(_FIRST, line)

    def begin(self, turn: NewTurn) -> bool:
        changes = "begun_line = line, place = 0, cause = NULL, job = %s, task_id = %s, parked_as = %s"
        # MySQL lets a statement read the table that it changes only through a derived table.
        is_first = f"id = (SELECT id FROM (SELECT id FROM {_TABLE} {_FIRST}) head)"
        try:
            return self._change(
                turn.id, changes, turn.job, turn.task_id, turn.parked_as, only_if=(is_first, turn.line)
            )
        except IntegrityError:  # another has begun at the same time
            return False

    def rename(self, turn: NewTurn) -> None:
        self._turns.filter(id=turn.id).update(task_id=turn.task_id, parked_as=turn.parked_as)

    def note_cause(self, turn_id: str, cause: str) -> None:
        self._change(turn_id, "cause = %s", cause)

    def finish(self, turn: NewTurn) -> bool:
        # The place becomes the time, so that the index of the lines also finds the turns that have expired.
        changes = "line = NULL, begun_line = NULL, cause = NULL, task_id = '', place = %s, job = %s"
        self._change(turn.id, changes, time.time(), turn.job)
        return self.wake_first(turn.line)

    def remove(self, turn_id: str) -> None:
        self._turns.filter(id=turn_id, line__isnull=False).delete()

    def forget_finished(self, turn_id: str) -> None:
        self._turns.filter(id=turn_id, line=None).delete()

    def wake_first(self, line: str) -> bool:
        return (first := self.first(line)) is not None and self.parking.wake_those_held(
            HOLDER, first.parked_as
        )

    def count_ahead(self, turn_id: str) -> int:
        if (own := self._turns.filter(id=turn_id, line__isnull=False).first()) is None:
            return 0
        is_ahead = Q(place__lt=own.place) | Q(place=own.place, number__lt=own.number)
        return self._turns.filter(is_ahead, line=own.line).count()

    def count_after(self, turn_id: str) -> int:
        own = self.get(turn_id)
        return (
            self._turns.filter(line=own.line).count() - self.count_ahead(turn_id) - 1
            if own and own.cause
            else 0
        )

    def count_behind(self, causes: Sequence[str]) -> dict[str, int]:
        counts = {}
        for cause in self._turns.filter(cause__in=causes).values_list("cause", flat=True).distinct():
            lines = self._turns.filter(cause=cause).values("line")
            waiting = self._turns.filter(line__in=lines, cause=None, begun_line=None)
            counts[str(cause)] = waiting.aggregate(jobs=Count("*"))["jobs"]
        return counts

    def lines(self, after: str, limit: int) -> list[Line]:
        own = self._turns.filter(line__gt=after, environment=self.environment).order_by("line")
        names = list(own.values_list("line", flat=True).distinct()[:limit])
        found = own.filter(line__in=names).values_list("line").annotate(turns=Count("*"), at=Min("changed"))
        return [Line(*each) for each in found]

    def expired(self) -> QuerySet[Turn]:
        return self._turns.filter(line=None, place__lt=time.time() - _KEPT_FOR)

    def _insert(self, turn: NewTurn, last_place: Any) -> None:
        fields = turn._asdict() | {"place": turn.place or last_place}
        row = Turn(**fields, changed=time.time(), environment=self.environment)
        self._turns.bulk_create([row], ignore_conflicts=True)

    def _one(self, condition: str, value: str) -> StoredTurn | None:
        with connections[self.alias].cursor() as cursor:
            cursor.execute(f"{_SELECT} {condition}", [value])
            row = cursor.fetchone()
        return _turn(row) if row else None

    def _change(
        self, turn_id: str, changes: str, *values: Any, only_if: tuple[str, ...] = (_IS_IN_A_LINE,)
    ) -> bool:
        """`only_if` is a condition and its values."""
        with connections[self.alias].cursor() as cursor:
            statement = f"UPDATE {_TABLE} SET {changes}, changed = %s WHERE id = %s AND {only_if[0]}"
            cursor.execute(statement, [*values, time.time(), turn_id, *only_if[1:]])
            return bool(cursor.rowcount)


def _turn(row: Sequence[Any]) -> StoredTurn:
    id_, line, job, task_id, parked_as, begun_line, cause, changed = row
    return StoredTurn(id_, line, job, task_id, parked_as, begun_line is not None, cause, changed)
