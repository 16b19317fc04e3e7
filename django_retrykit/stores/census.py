"""With more failed rows than a page can count, the leader counts them, and a reader adds the failures since.

Counters kept at each write would miss the changes that a project makes with its own queries.
"""

import json
import time
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from django.utils import timezone
from pydantic import TypeAdapter

from django_retrykit.stores.causes import (
    Cause,
    count_causes,
    count_environments,
    failed_rows,
    largest_first,
    look_into,
    merge,
    newest_of,
)
from django_retrykit.stores.controls import DatabaseControls

CENSUS_FORMAT = 1
#: Up to so many failed rows, there is no census.
FEW_ROWS = 20_000
#: A cause with no more rows than this is counted anew by a page that shows it.
SMALL_CAUSE = 200

_KIND, _NAME = "census", str(CENSUS_FORMAT)
_EVERY, _REST_FACTOR = 30.0, 10
#: A row is committed within this long of its time.
_SETTLED = timedelta(seconds=5)
_MOST_LARGE = 200


@dataclass
class Counted:
    #: Largest first. Those that have their parts are the large ones of a census.
    causes: list[Cause]
    #: The time of the census. None if all was counted just now.
    at: datetime | None = None


_COUNTED = TypeAdapter(Counted)


class Census:
    def __init__(self, alias: str) -> None:
        self.rows, self.store = failed_rows(alias), DatabaseControls(alias)

    def is_in_use(self) -> bool:
        return self._has_many() and self._stored() is not None

    def read(self) -> Counted:
        if not (stored := self._stored()) or not self._has_many():
            return Counted(count_causes(self.rows))
        census = _COUNTED.validate_json(stored[1])
        causes = {cause.fingerprint: cause for cause in self._not_emptied(census.causes)}
        since = self.rows.filter(failed_at__gte=census.at)
        for new in count_environments(since.filter(generation=0)):
            merge(causes, new)
        for again in count_environments(since.filter(generation__gt=0)):  # the census may have these already
            merge(causes, again, max)
        return Counted(largest_first(list(causes.values())), census.at)

    def take(self) -> float:
        """The leader's duty. It counts for a tenth of the time at most."""
        started = time.monotonic()
        if self._has_many():
            self._count()
        elif stored := self._stored():
            self.store.write(_KIND, _NAME, stored[0], None)
        return max(_EVERY, _REST_FACTOR * (time.monotonic() - started))

    def _count(self) -> None:
        at = timezone.now() - _SETTLED
        rows = self.rows.filter(failed_at__lt=at)
        causes = count_environments(rows)
        for cause in causes[:_MOST_LARGE]:
            if cause.count > SMALL_CAUSE:
                look_into(rows, [cause])
        fields = _COUNTED.dump_python(Counted(causes, at), mode="json", exclude_defaults=True)
        data = json.dumps({"v": CENSUS_FORMAT, **fields}, separators=(",", ":"))
        self.store.write(_KIND, _NAME, stored[0] if (stored := self._stored()) else 0, data)

    def _not_emptied(self, causes: list[Cause]) -> list[Cause]:
        """Whoever has just requeued or discarded a large cause, or a part of one, sees it go."""
        keys = {
            key for cause in causes if cause.parts for key in (cause.newest, *(p.newest for p in cause.parts))
        }
        rows = self.rows.model.objects.using(self.rows.db).filter(pk__in=keys).order_by()
        found = {pk: rest for pk, *rest in rows.values_list("pk", "status", "fingerprint", "part")}

        def newest(cause: Cause, key: int | None, **alike: str | None) -> int | None:
            if key in found and found[key][:2] == ["failed", cause.fingerprint]:
                return key
            return newest_of(self.rows, fingerprint=cause.fingerprint, **alike)

        for cause in (cause for cause in causes if cause.parts):
            cause.newest, parts, cause.parts = newest(cause, cause.newest), cause.parts, []
            for part in (part for part in parts if cause.newest and part.newest in found):
                if key := newest(cause, part.newest, part=found[part.newest][2]):
                    cause.parts.append(replace(part, newest=key))
                else:
                    cause.count -= part.count
            cause.count *= bool(cause.newest)
        return [cause for cause in causes if cause.count]

    def _has_many(self) -> bool:
        return self.rows[FEW_ROWS:].exists()

    def _stored(self) -> tuple[int, str] | None:
        return next(
            ((revision, data) for _, name, revision, data in self.store.read([_KIND]) if name == _NAME), None
        )
