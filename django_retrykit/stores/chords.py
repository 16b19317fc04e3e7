"""The records of chords, as two tables."""

from collections.abc import Mapping

from django.db import IntegrityError, connections, transaction
from django.db.models import Count, QuerySet

from celery_retrykit.capture import digest
from celery_retrykit.stores.chords import PAGE, Chord, next_revision
from celery_retrykit.stores.scope import Scope
from django_retrykit.models import ChordPart, ChordRecord


class DatabaseChords:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.environment = alias, scope.environment

    @property
    def _chords(self) -> QuerySet[ChordRecord]:
        return ChordRecord.objects.using(self.alias)

    @property
    def _parts(self) -> QuerySet[ChordPart]:
        return ChordPart.objects.using(self.alias)

    def ping(self) -> None:
        self._chords.filter(key="").update(due=0)

    def get(self, group_id: str) -> Chord | None:
        found = self._chords.filter(key=digest(group_id)).values_list("data", flat=True)
        return next(map(Chord.load, found), None)

    def save(self, chord: Chord) -> bool:
        key, new = digest(chord.group_id), next_revision(chord)
        values = {"revision": new.revision, "due": new.due, "data": new.dump()}
        if chord.revision:
            return bool(self._chords.filter(key=key, revision=chord.revision).update(**values))
        try:
            with transaction.atomic(self.alias):
                self._chords.create(key=key, group_id=chord.group_id, environment=self.environment, **values)
        except IntegrityError:
            return False
        return True

    def delete(self, chord: Chord) -> None:
        with transaction.atomic(self.alias):
            if self._chords.filter(key=digest(chord.group_id), revision=chord.revision).delete()[0]:
                self.clear(chord.group_id)

    def due(self, now: float) -> list[str]:
        due = self._chords.filter(due__lte=now, environment__in={"", self.environment})
        return list(due.order_by("due").values_list("group_id", flat=True)[:PAGE])

    def with_parts(self) -> list[str]:
        return list(
            self._chords.filter(key__in=self._parts.values("chord")).values_list("group_id", flat=True)
        )

    def put(self, group_id: str, succeeded: Mapping[str, str], failed: Mapping[str, str]) -> None:
        chord = digest(group_id)

        def rows(parts: Mapping[str, str]) -> list[ChordPart]:
            # Sorted, so that two processes cannot deadlock.
            return [
                ChordPart(chord + name, chord, parts is succeeded, text)
                for name, text in sorted(parts.items())
            ]

        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._parts.bulk_create(rows(failed), PAGE, ignore_conflicts=True)
        self._parts.bulk_create(
            rows(succeeded),
            PAGE,
            update_conflicts=True,
            update_fields=["has_succeeded", "data"],
            unique_fields=["key"] if names_its_key else None,
        )

    def rewrite(self, group_id: str, name: str, old: str, new: str) -> None:
        self._parts.filter(key=digest(group_id) + name, data=old).update(data=new)

    def has(self, group_id: str, name: str) -> bool:
        return self._parts.filter(key=digest(group_id) + name).exists()

    def count(self, group_id: str) -> tuple[int, int]:
        parts = self._parts.filter(chord=digest(group_id))
        counts = dict(parts.values_list("has_succeeded").annotate(parts=Count("*")))
        return counts.get(True, 0), counts.get(False, 0)

    def parts(self, group_id: str, succeeded: bool) -> dict[str, str]:
        found = self._parts.filter(chord=(chord := digest(group_id)), has_succeeded=succeeded)
        return {key.removeprefix(chord): text for key, text in found.values_list("key", "data")}

    def clear(self, group_id: str) -> None:
        self._parts.filter(chord=digest(group_id)).delete()
