"""The index by which tracked jobs are found. It has the terms of their arguments, and none for an error's words.

A term's number has the 12 digits of its value, and 3 for its argument's name. So a rare `order_id=1` is found quickly
even if `quantity=1` is common. The index only gives candidates, which are then checked against their `about`.
"""

import heapq
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache

from django.db.models import QuerySet

from celery_retrykit.capture import digest
from celery_retrykit.stores.index import DIGITS, Wanted
from django_retrykit.models import TrackedTerm
from django_retrykit.models.jobs import starting_with

_OF_THE_VALUE = 12
_COMMON = 2000
PAGE = 500


def terms_in(about: str | None) -> list[str]:
    return list(json.loads(about)["terms"]) if about else []


def numbers_of(terms: Iterable[str]) -> list[int]:
    return sorted({_number(term, term[DIGITS:]) for term in terms if term[DIGITS:]})


def _number(digits: str, path: str) -> int:
    return int(digits[:_OF_THE_VALUE] + _digits_of_name(path.rpartition(".")[2]), 16)


@lru_cache(maxsize=1024)
def _digits_of_name(name: str) -> str:
    return digest(name)[: DIGITS - _OF_THE_VALUE]


def candidates(alias: str, groups: Iterable[Iterable[Wanted]]) -> Iterator[str]:
    """The keys of the jobs that may have a term of the rarest group. The last to be sent comes first."""
    terms = TrackedTerm.objects.using(alias)
    choices = [{number for wanted in group for number in _numbers_for(terms, wanted)} for group in groups]
    if len(choices) > 1:
        choices.sort(key=lambda numbers: terms.filter(digits__in=numbers).values("digits")[:_COMMON].count())
    streams = (_newest_first(terms.filter(digits=number)) for number in choices[0])
    return (key for _, key in heapq.merge(*streams, reverse=True))


def _numbers_for(terms: QuerySet[TrackedTerm], wanted: Wanted) -> Iterator[int]:
    for digits in wanted.digits:
        if wanted.name:
            yield _number(digits, wanted.name)
            continue
        # The index leads from one name that has this value straight to the next.
        alike = terms.filter(starting_with(digits[:_OF_THE_VALUE])).order_by("digits")
        numbers, last = alike.values_list("digits", flat=True), -1
        while (found := numbers.filter(digits__gt=last).first()) is not None:
            yield (last := found)


def _newest_first(terms: QuerySet[TrackedTerm]) -> Iterator[tuple[int, str]]:
    """A page takes all that have its last sequence number, so the index needs no third column."""
    pairs = rest = terms.order_by("-sequence").values_list("sequence", "job")
    while len(page := list(rest[:PAGE])) == PAGE:
        last = page[-1][0]
        yield from (pair for pair in page if pair[0] != last)
        yield from pairs.filter(sequence=last)
        rest = pairs.filter(sequence__lt=last)
    yield from page
