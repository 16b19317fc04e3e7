"""What `each` can go through. A source yields every item with the place that comes after it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from operator import attrgetter, itemgetter
from typing import Any, Protocol

from celery_retrykit.execution.resuming import values
from celery_retrykit.policy.errors import brief
from celery_retrykit.policy.resuming import StepError

_FIRST_BATCH, _LARGEST_BATCH = 100, 1000
#: The rows of a batch that are still left after this many seconds are read again, since they may have changed.
_FRESH_FOR = 1.0


class Source(Protocol):
    #: A place means nothing to a source of another kind.
    kind: str

    def after(self, place: Any) -> Iterator[tuple[Any, Any]]:
        """None is the start."""

    def count_after(self, place: Any, total_before: int | None) -> int | None:
        """`total_before` is how many items an earlier run has counted in all."""


def source_of(items: Any) -> Source:
    if hasattr(items, "get_queryset") or (hasattr(items, "model") and hasattr(items, "query")):
        return _Rows(items.all())
    if isinstance(items, Sequence):
        return _Items(items)
    if callable(items):
        return _Pages(items)
    raise StepError(
        f"A {type(items).__name__} has no fixed order, so a later run could not go on in it. "
        "Give `each` a queryset, a list, a range, or a function from a cursor to a page."
    )


class _Items:
    kind = "a sequence"

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def after(self, place: int | None) -> Iterator[tuple[Any, int]]:
        start = place or 0
        rest = self.items[start:] if isinstance(self.items, range) else islice(self.items, start, None)
        return zip(rest, count(start + 1))

    def count_after(self, place: int | None, total_before: int | None) -> int:
        if len(self.items) < (total_before or 0):
            raise StepError(
                f"It had {total_before:,} items and now has {len(self.items):,}, so going on would skip some. "
                "Give it the same sequence in every run, or a queryset."
            )
        return len(self.items) - (place or 0)


class _Pages:
    """The place is a page's cursor, and how many of that page's items are done."""

    kind = "pages"

    def __init__(self, fetch: Callable[[Any], Any]) -> None:
        self.fetch = fetch

    def after(self, place: Sequence[Any] | None) -> Iterator[tuple[Any, Any]]:
        cursor, done = place or (None, 0)
        while True:
            items, following = self._page(cursor)
            for number, item in islice(enumerate(items, 1), done, None):
                is_page_done = number == len(items) and following is not None
                yield item, (following, 0) if is_page_done else (cursor, number)
            if following is None:
                return
            cursor, done = following, 0

    def count_after(self, place: Any, total_before: int | None) -> None:
        return None

    def _page(self, cursor: Any) -> tuple[list[Any], Any]:
        page = self.fetch(cursor)
        if not (isinstance(page, tuple) and len(page) == 2 and isinstance(page[0], Iterable)):
            raise StepError(
                f"The function must return (items, next_cursor), and returned a {type(page).__name__}."
            )
        following = values.load(values.dump(page[1], "The next cursor", values.PLACE_LIMIT))
        if following is not None and following == cursor:
            raise StepError(
                "The function returned the cursor that it was given. Return None after the last page."
            )
        return list(page[0]), following


class _Rows:
    """The place is the primary key of the last row that is done."""

    kind = "a queryset"

    def __init__(self, rows: Any) -> None:
        key = rows.model._meta.pk
        names = {"pk", key.name, key.attname}
        if rows.query.is_sliced or rows.query.combinator:
            raise StepError(
                "A queryset that is sliced, or is a union, cannot be read in batches. Filter it instead."
            )
        if not rows.query.standard_ordering:
            raise StepError("A queryset is gone through by primary key, so it cannot be reversed.")
        if not set(rows.query.order_by) <= names:
            raise StepError(
                f"A queryset is gone through by primary key, so it cannot be ordered by {brief(rows.query.order_by)}."
            )
        self.rows, self._key_of = rows.order_by("pk"), _key_getter(rows, names)

    def after(self, place: Any) -> Iterator[tuple[Any, Any]]:
        size = _FIRST_BATCH
        while batch := list(self._rows_after(place)[:size]):
            stale_at, done = time.monotonic() + _FRESH_FOR, 0
            for row in batch:
                place, done = self._key_of(row), done + 1
                yield row, place
                if time.monotonic() > stale_at:
                    break
            size = min(2 * done, _LARGEST_BATCH)

    def count_after(self, place: Any, total_before: int | None) -> int:
        return int(self._rows_after(place).count())

    def _rows_after(self, place: Any) -> Any:
        return self.rows if place is None else self.rows.filter(pk__gt=place)


def _key_getter(rows: Any, names: set[str]) -> Callable[[Any], Any]:
    """How to read a row's primary key, whatever `values` or `values_list` has made of the row."""
    if rows._fields is None:
        return attrgetter("pk")
    fields = list(rows._fields or (field.attname for field in rows.model._meta.concrete_fields))
    if (name := next((field for field in fields if field in names), None)) is None:
        raise StepError("A queryset is gone through by primary key. Add 'pk' to its values.")
    by_name, by_index = itemgetter(name), itemgetter(fields.index(name))
    is_flat = rows._iterable_class.__name__.startswith("Flat")
    return lambda row: row if is_flat else by_name(row) if isinstance(row, dict) else by_index(row)
