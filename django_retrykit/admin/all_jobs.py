"""The list of jobs in every state, and the search box that leads to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.own_buffer import write_own_buffer
from celery_retrykit.operations.search import parked_search
from celery_retrykit.operations.search.found_jobs import STATES, FoundJob
from celery_retrykit.operations.search.jobs import JobSearch
from celery_retrykit.operations.search.query import Word, parse
from celery_retrykit.policy.durations import in_words
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.text import one_line
from django_retrykit.admin import pages, tracked
from django_retrykit.admin.search import Search
from django_retrykit.models import FailedJob
from django_retrykit.stores.failures import matching, row_of

_PER_PAGE, _MOST_PAGES = 50, 20
#: A search checks at most so many of the tracked jobs that have its rarest word.
_MOST_CHECKED = 500


@dataclass
class _Matches:
    """The first jobs that match what a person has typed: those with an exact argument, and then the newest."""

    search: JobSearch
    query: str
    most: int
    has_rows: bool = True
    troubles: list[str] = field(default_factory=list)
    is_cut: bool = False
    _exact: set[str] = field(default_factory=set)

    def jobs(self) -> list[FoundJob]:
        write_own_buffer(self.search.runtime)
        try:
            words = parse(self.search.runtime, self.query)
        except RequeueError as error:
            self.troubles.append(str(error))
            return []
        found: dict[str, FoundJob] = {}
        with pages.reaching("all the jobs", self.troubles):
            if not words:
                return list(islice(self.search.jobs(), self.most))
            sources = self._parked(words), self._rows(words), self._tracked(words)
            for job in chain.from_iterable(islice(self.search.resolved(each), self.most) for each in sources):
                found.setdefault(job.identity, job)
        return sorted(found.values(), key=lambda job: (job.task_id in self._exact, job.since), reverse=True)

    def _parked(self, words: list[Word]) -> Iterator[Parked]:
        where = parked_search.ParkedFilter(words=tuple(words), task=self.search.task)
        found = parked_search.find(self.search.runtime, where, self.most)
        self.troubles += found.troubles
        self.is_cut |= found.is_cut
        self._exact |= {job.task_id for job in found.jobs if where.is_exact(job)}
        yield from (job for job in found.jobs if not job.kind.is_report)

    def _rows(self, words: list[Word]) -> Iterator[Row]:
        if FailedJob.objects.filter(part=None).exists():
            self.troubles.append(
                "Some rows are not indexed yet, so no argument finds them. Workers see to that."
            )
        if not (self.has_rows and self.search.statuses):
            return
        search, where = Search(words), self.search.row_filter
        jobs = search.narrow(matching(FailedJob.objects.all(), where)).defer("message")
        exact = list(map(row_of, jobs.filter(pk__in=search.exact)[: self.most]))
        self._exact |= {row.task_id for row in exact}
        rest = map(row_of, jobs.exclude(pk__in=search.exact)[: self.most - len(exact)])
        yield from filter(where.admits, chain(exact, rest))

    def _tracked(self, words: list[Word]) -> Iterator[Summary]:
        runtime = self.search.runtime
        if not (runtime.tracks_jobs and runtime.database):
            return
        for record in tracked.records(
            *map(tracked.key_of, {self.query.strip(), *(word.text for word in words)})
        ):
            self._exact.add(record.task_id)
            yield from filter(self.search.record_filter().admits, [record])
        exact = tuple(word.exact for word in words)
        for record in runtime.database.tracked_search.find(self.search.record_filter(exact, _MOST_CHECKED)):
            self._exact.add(record.task_id)
            yield record
        # A word's last piece is as a rule its rarest, as in ORD-8805.
        inside = tuple((*word.exact, *word.pieces[-1:]) for word in words)
        for record in runtime.database.tracked_search.find(self.search.record_filter(inside, _MOST_CHECKED)):
            if all(word.is_among(record.about.terms if record.about else ()) for word in words):
                yield record


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    task, state = (one_line(request.GET.get(name, "").strip(), 255) or None for name in ("task", "state"))
    number, query = min(pages.number(request, "page"), _MOST_PAGES), request.GET.get("q", "")
    search = JobSearch(pages.runtime_with_tasks(), task, state if state in STATES else None)
    matches = _Matches(search, query, number * _PER_PAGE + 1)
    jobs = matches.jobs()[(number - 1) * _PER_PAGE :]
    return pages.page(
        site,
        request,
        "jobs",
        "All jobs",
        troubles=pages.obstacles() + matches.troubles,
        jobs=_with_addresses(site, jobs[:_PER_PAGE]),
        states=STATES,
        is_filtered=bool(query.strip() or task or search.state),
        searched=_what_is_searched(),
        number=number,
        has_next=len(jobs) > _PER_PAGE and number < _MOST_PAGES,
        is_cut=matches.is_cut or len(jobs) > _PER_PAGE,
    )


def beside_the_rows(site: AdminSite, query: str) -> dict[str, Any]:
    """The jobs with no failed or discarded row that also match a search in the list of rows."""
    if not query.strip():
        return {}
    matches = _Matches(JobSearch(pages.runtime_with_tasks()), query, _PER_PAGE + 1, has_rows=False)
    others = [job for job in matches.jobs() if not job.row_id]
    return {
        "others": _with_addresses(site, others[:_PER_PAGE]),
        "more_others": matches.is_cut or len(others) > _PER_PAGE,
        "searched": _what_is_searched(),
        "troubles": matches.troubles,
    }


def _with_addresses(site: AdminSite, jobs: Iterable[FoundJob]) -> list[tuple[FoundJob, str]]:
    jobs = list(jobs)
    job_ids = [job.source.job_id for job in jobs if isinstance(job.source, Row)]
    keys = dict(FailedJob.objects.filter(job_id__in=job_ids).values_list("job_id", "pk"))

    def address(source: Summary | Row | Parked) -> str:
        if isinstance(source, Row):
            return pages.address(site, "change", keys.get(source.job_id, 0))
        return pages.address(site, "waiting_job" if isinstance(source, Parked) else "tracked_job", source.key)

    return [(job, address(job.source)) for job in jobs]


def _what_is_searched() -> str:
    runtime = pages.runtime_with_tasks()
    if not runtime.tracks_jobs:
        others = "No job is tracked, so those that are queued, are running or have succeeded are not known."
    else:
        ended = f", or have succeeded in the last {in_words(runtime.settings.HISTORY)}" * bool(
            runtime.settings.HISTORY
        )
        others = f"So were the arguments and the whole ids of tracked jobs that are queued or running{ended}."
    return (
        "Failed and waiting jobs were searched by their arguments and the words in those, and by id, task and error. "
        f"{others} A secret is never searched, and a job must match every word."
    )
