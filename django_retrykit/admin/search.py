"""Searching the failed jobs. Each word is looked up in each index first, so that the last query is a simple one."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Exists, Func, OuterRef, Q, Subquery, TextField
from django.db.models.lookups import IsNull

from celery_retrykit.operations.search.query import Word
from celery_retrykit.stores.index import Wanted
from celery_retrykit.text import SEALED
from django_retrykit.models import FailedJob, FailedJobQuerySet
from django_retrykit.models.jobs import terms_like
from django_retrykit.stores.failures import indexes_words, starts_with

SEARCHED = ("task_name", "task_id", "exception_type", "exception_message")
#: A word that more rows have is common, and is left to the database to find.
_RARE, _DENSE = 1000, 20_000
#: Where no index helps, a part of a word is looked for in so many of the newest rows.
_NEWEST = 10_000
_SHORTEST_TRIGRAM = 3


class _Source(NamedTuple):
    """One way in which a row can match a word."""

    condition: Q
    #: The primary keys of the matching rows, unless there are many.
    keys: list[int]

    @property
    def is_rare(self) -> bool:
        return len(self.keys) < _RARE


class Search:
    def __init__(self, words: list[Word]) -> None:
        self.words, self.alias = words, FailedJob.objects.db
        self._by_term: dict[Wanted, _Source] = {}

    def narrow(self, jobs: FailedJobQuerySet) -> FailedJobQuerySet:
        jobs = _searchable(jobs)
        for word in self.words:
            sources = list(self._sources(word))
            rare = Q(pk__in={key for source in sources if source.is_rare for key in source.keys})
            common = [source.condition for source in sources if not source.is_rare]
            jobs = jobs.filter(Q(*common, rare, _connector=Q.OR))
        return jobs

    @property
    def exact(self) -> set[int]:
        """Rows that have one of the words as an argument's value."""
        return {key for word in self.words for wanted in word.exact for key in self._having(wanted).keys}

    def _sources(self, word: Word) -> Iterator[_Source]:
        is_indexed = indexes_words(self.alias)
        whole = [self._having(piece) for piece in word.pieces]
        yield from map(self._having, word.exact)
        if whole:
            yield self._all_of(whole)
        yield self._source(Q(part=word.text))
        if prefix := word.id_prefix:
            yield from (
                self._source(starts_with(self.alias, name, prefix.lower())) for name in ("task_id", "job_id")
            )
            yield self._source(starts_with(self.alias, "task_id", prefix))
        if not is_indexed and len(word.text) >= _SHORTEST_TRIGRAM:
            yield self._source(Q(searched__icontains=word.text))
        elif not (is_indexed and whole and all(not source.is_rare for source in whole)):
            is_plain = ~Q(exception_message__startswith=SEALED)
            texts = [Q(**{f"{name}__icontains": word.text}) for name in SEARCHED]
            texts[-1] &= is_plain
            yield self._source(Q(*texts, _connector=Q.OR) & Q(pk__gt=self._last_key - _NEWEST))

    def _source(self, condition: Q) -> _Source:
        found = _searchable(FailedJob.objects.order_by()).filter(condition).values_list("pk", flat=True)
        return _Source(condition, list(found[:_RARE]))

    def _having(self, wanted: Wanted) -> _Source:
        if wanted not in self._by_term:
            terms = terms_like(wanted).using(self.alias)
            keys = list(terms.values_list("job", flat=True)[:_RARE])
            own = terms.filter(job=OuterRef("pk"))
            condition = Q(Exists(own))
            if len(keys) == _RARE and connections[self.alias].vendor == "mysql" and terms[_DENSE:].exists():
                # It would gather every row that has the term, where the newest few will do.
                condition = Q(IsNull(Subquery(own.values("job")[:1]), False))
            self._by_term[wanted] = _Source(condition, keys)
        return self._by_term[wanted]

    def _all_of(self, sources: list[_Source]) -> _Source:
        if len(sources) == 1:
            return sources[0]
        condition = Q(*(Q(pk__in=source.keys) if source.is_rare else source.condition for source in sources))
        return (
            self._source(condition)
            if any(source.is_rare for source in sources)
            else _Source(condition, sources[0].keys)
        )

    @cached_property
    def _last_key(self) -> int:
        return FailedJob.objects.order_by("-pk").values_list("pk", flat=True).first() or 0


def _searchable(jobs: Any) -> FailedJobQuerySet:
    """Name the text that PostgreSQL has a trigram index on. The migration spells it the same way."""
    text = Func(*SEARCHED, template="(%(expressions)s)", arg_joiner=" || ' ' || ", output_field=TextField())
    searchable: FailedJobQuerySet = jobs.alias(searched=text)
    return searchable
