"""Finding parked jobs. The index gives candidates by the rarest thing that is asked for, and each is then checked."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain, islice

from celery_retrykit.jobs.describing import describe
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.messages.header import task_digest
from celery_retrykit.operations.search.query import Word
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.words import cannot_reach
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.index import Asking, Wanted, facet, id_facet
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.sealing import Keyring

STATES = ("retry", "held", "scheduled", "snooze", "unsent", "outage")
#: A page checks at most this many candidates in each store.
MOST_CHECKED = 1000
#: This many of the soonest jobs are checked without the index. That finds parts of words, and jobs not indexed yet.
_SOONEST = 500


@dataclass(frozen=True, kw_only=True)
class ParkedFilter:
    words: tuple[Word, ...] = ()
    arguments: tuple[Wanted, ...] = ()
    #: A task id, or its first characters.
    id_prefix: str | None = None
    #: A task's name, or a glob.
    task: str | None = None
    #: One of STATES.
    state: str | None = None
    part: str | None = None

    def admits(self, job: Parked) -> bool:
        terms = job.about.terms if job.about else ()
        return (
            job.task_id.startswith(self.id_prefix or "")
            and (self.task is None or self.task == job.task_name or fnmatchcase(job.task_name, self.task))
            and self.state in (None, job.kind.state)
            and self.part in (None, job.about and job.about.part)
            and all(wanted.is_among(terms) for wanted in self.arguments)
            and all(_has(job, word, terms) for word in self.words)
        )

    def is_exact(self, job: Parked) -> bool:
        terms = job.about.terms if job.about else ()
        return any(wanted.is_among(terms) for word in self.words for wanted in word.exact)

    def leads(self, keyring: Keyring) -> list[list[str]]:
        """What to look up in the index: for each condition, the terms of which a matching job has at least one."""
        leads = [list(wanted.digits) for wanted in self.arguments]
        for word in self.words:
            others = [facet("state", word.text.lower()), id_facet(word.text)]
            leads.append(
                [*(each for wanted in (*word.exact, *word.pieces[-1:]) for each in wanted.digits), *others]
            )
        is_glob = any(sign in (self.task or "") for sign in "*?[")
        # A job in the outbox is indexed only after a while.
        facets = {
            "task": None if is_glob else self.task,
            "state": None if self.state == "unsent" else self.state,
        }
        leads += [[facet(kind, text)] for kind, text in facets.items() if text]
        leads += [list(Asking(keyring).fact("part", self.part).digits)] if self.part else []
        return [*leads, [id_facet(self.id_prefix)]] if self.id_prefix else leads


def _has(job: Parked, word: Word, terms: tuple[str, ...]) -> bool:
    labels = f"{job.task_name} {job.task_id} {job.why} {job.kind.state} {job.about.part if job.about else ''}"
    return word.text.lower() in labels.lower() or word.is_among(terms)


@dataclass
class Found:
    #: The jobs with an argument that matches exactly come first. The rest are in the order of their due times.
    jobs: list[Parked] = field(default_factory=list)
    #: More jobs may match than these.
    is_cut: bool = False
    #: For each store that could not be asked, why.
    troubles: list[str] = field(default_factory=list)


def find(runtime: Runtime, where: ParkedFilter, most: int | None = MOST_CHECKED) -> Found:
    """Search each parking store, checking at most `most` jobs in it. If one store is down, the other is searched."""
    found, lists = Found(), []
    for store in runtime.parking:
        try:
            candidates = _candidates(
                store, where, where.leads(runtime.scope.keyring), is_thorough=most is None
            )
            lists.append({job.key: job for job in islice(candidates, most) if where.admits(job)}.values())
            found.is_cut |= next(candidates, None) is not None
        except Exception as error:
            if not is_outage(error):
                raise
            name = "Redis" if store is runtime.redis_parking else "the database"
            found.troubles.append(cannot_reach(f"the jobs that are parked in {name}", error))
    found.jobs = sorted(chain(*lists), key=lambda job: (not where.is_exact(job), job.due))
    return found


def each_match(runtime: Runtime, store: ParkingStore, where: ParkedFilter) -> Iterator[Parked]:
    """Every job that matches, even one that has not been indexed yet, as in the outbox. A job may come twice."""
    leads = where.leads(runtime.scope.keyring)
    yield from filter(where.admits, _candidates(store, where, leads, is_thorough=True))
    for key in islice(chain.from_iterable(store.unindexed(0)), MOST_CHECKED) if where.arguments else ():
        with suppress(UnreadableMessage):
            if job := store.peek(key):
                job = replace(job, about=describe(runtime, runtime.codec.load(job.message)))
                yield from filter(where.admits, [job])


def _candidates(
    store: ParkingStore, where: ParkedFilter, leads: list[list[str]], is_thorough: bool
) -> Iterator[Parked]:
    needs_index = where.words or where.arguments or where.part or where.id_prefix
    if not leads or (is_thorough and not needs_index):
        yield from store.waiting()
        return
    for id_ in filter(None, [where.id_prefix, *(word.text for word in where.words)]):
        yield from store.look_up(store.keys(f"{task_digest(id_)}."))
    sizes = {digits: store.count_with_term(digits, 10 * MOST_CHECKED) for digits in set(chain(*leads))}
    rarest = min(leads, key=lambda lead: sum(sizes[digits] for digits in lead))
    indexed = (
        job
        for digits in dict.fromkeys(rarest)
        if sizes[digits]
        for page in store.with_term(digits)
        for job in page
    )
    soonest = {job.key: job for job in islice(store.waiting(), _SOONEST) if where.admits(job)}
    yield from soonest.values()
    yield from (job for job in indexed if job.key not in soonest)
