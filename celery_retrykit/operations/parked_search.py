"""Finding parked jobs. The index gives candidates by the rarest thing that is asked for, and each is then checked."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, islice

from celery_retrykit.jobs.sending import state_of
from celery_retrykit.log import error_line
from celery_retrykit.messages.header import tie
from celery_retrykit.operations.search import Word
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.index import Asking, Wanted, facet, id_facet
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.sealing import Keyring

STATES = ("retry", "held", "scheduled", "snooze", "unsent", "outage")
#: For a page: the most candidates that are checked in each store.
MOST_CHECKED = 1000
#: So many of the soonest jobs are checked too, for a part of a word, and for those that are not indexed yet.
_SOONEST = 500


@dataclass(frozen=True, kw_only=True)
class ParkedFilter:
    words: tuple[Word, ...] = ()
    arguments: tuple[Wanted, ...] = ()
    #: A task id, or its first characters.
    id_prefix: str | None = None
    #: A task's name, or a glob.
    task: str | None = None
    #: "held", or a job's `why`.
    state: str | None = None
    part: str | None = None

    def admits(self, job: Parked) -> bool:
        terms = job.about.terms if job.about else ()
        return (
            job.task_id.startswith(self.id_prefix or "")
            and (self.task is None or self.task == job.task_name or fnmatchcase(job.task_name, self.task))
            and self.state in (None, state_of(job.why))
            and self.part in (None, job.about and job.about.part)
            and all(wanted.is_among(terms) for wanted in self.arguments)
            and all(_has(job, word, terms) for word in self.words)
        )

    def is_exact(self, job: Parked) -> bool:
        terms = job.about.terms if job.about else ()
        return any(wanted.is_among(terms) for word in self.words for wanted in word.exact)

    def leads(self, keyring: Keyring) -> list[list[str]]:
        """For each condition that the index knows, the digits of the terms of which a job must have one."""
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
        return leads + [[id_facet(self.id_prefix or "")]] * bool(self.id_prefix)


def _has(job: Parked, word: Word, terms: tuple[str, ...]) -> bool:
    labels = (
        f"{job.task_name} {job.task_id} {job.why} {state_of(job.why)} {job.about.part if job.about else ''}"
    )
    return (
        word.text.lower() in labels.lower()
        or any(wanted.is_among(terms) for wanted in word.exact)
        or (bool(word.pieces) and all(wanted.is_among(terms) for wanted in word.pieces))
    )


@dataclass
class Found:
    #: Those with an argument that matches exactly, and then the soonest.
    jobs: list[Parked] = field(default_factory=list)
    #: More jobs may match than these.
    is_cut: bool = False
    #: For each store that could not be asked, why.
    troubles: list[str] = field(default_factory=list)


def find(runtime: Runtime, where: ParkedFilter, most: int | None = MOST_CHECKED) -> Found:
    """Checks at most so many jobs in each store, or all that could match. One that is down leaves out only its own."""
    found, lists = Found(), []
    for store in runtime.parking:
        try:
            candidates = _candidates(
                store, where, where.leads(runtime.scope.keyring), is_thorough=most is None
            )
            lists.append({job.key: job for job in islice(candidates, most) if where.admits(job)}.values())
            found.is_cut |= next(candidates, None) is not None
        except Exception as error:
            name = "Redis" if store is runtime.redis_parking else "the database"
            found.troubles.append(f"Cannot reach the jobs that are parked in {name}: {error_line(error)}")
    found.jobs = sorted(chain(*lists), key=lambda job: (not where.is_exact(job), job.due))
    return found


def _candidates(
    store: ParkingStore, where: ParkedFilter, leads: list[list[str]], is_thorough: bool
) -> Iterator[Parked]:
    needs_index = where.words or where.arguments or where.part or where.id_prefix
    if not leads or (is_thorough and not needs_index):
        yield from store.waiting()
        return
    for id_ in filter(None, [where.id_prefix, *(word.text for word in where.words)]):
        yield from store.look_up(store.keys(f"{tie(id_)}."))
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
