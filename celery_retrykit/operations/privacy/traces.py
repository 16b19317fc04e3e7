"""What the erased jobs may have left in other records, and whether a given text is such a copy.

A value means nothing by itself: customer 12 is not partner 12. So a key counts only under the name, or for the task,
that an erased job had it. A key or an error that some other job has too is not one person's, and stays.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import chain

from celery_retrykit.jobs.describing import keys_of, may_open
from celery_retrykit.jobs.signatures import parameters_of, policy_named
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.operations.controls.breakers import policies_by_breaker
from celery_retrykit.policy.guards import HEADER_LABEL, SHARED_BY_KEY
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.redaction import by_name
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import Pause
from celery_retrykit.stores.failures import Row, RowFilter
from celery_retrykit.stores.index import PART_LIMIT, Asking, Wanted, term_of, text_of
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.text import one_line

ERASED = "(erased)"
#: A long error is stored without its middle, so it is recognised by this many characters at each end.
_HEAD, _TAIL, _GAP = 100, 60, " [...] "
#: In a text that a person wrote, a value with fewer characters is probably about something else.
_DISTINCT = 5
_MORE = " and more"


class Traces:
    def __init__(self, runtime: Runtime, asked: Mapping[str, object]) -> None:
        self.runtime, self.asked = runtime, {name: text_of(value) for name, value in asked.items()}
        self.job_ids, self.task_ids, self._fingerprints = set[str](), set[str](), set[str]()
        #: By a value's term: the arguments and the key functions that gave it, and the tasks whose key it was.
        self._names: defaultdict[str, set[object]] = defaultdict(set)
        self._tasks: defaultdict[str, set[str]] = defaultdict(set)
        #: The task name and task id of each job whose id contains its data.
        self._telling_ids: set[tuple[str, str]] = set()
        self._addresses: set[tuple[str, str]] = set()
        #: For each error's message, its task.
        self._errors: dict[str, str] = {}
        self._is_shared = cache(self._others_have)
        self._is_common_error = cache(self._others_failed_with)
        if len(asked) == 1:  # of several, none names the person by itself
            self._add_values(self.asked.items())

    def add(self, job: Row | Parked | Summary, job_id: str, envelope: Envelope | None) -> None:
        self.job_ids.add(job_id)
        self.task_ids.add(job.task_id)
        part = job.part if isinstance(job, Row) else job.about and job.about.part
        keys = [part] if part else []
        if envelope:
            self.add_errors(job.task_name, (attempt.message for attempt in envelope.header().history))
            with suppress(UnreadableMessage):
                keys += self._add_arguments(envelope, job.parameters if isinstance(job, Row) else [])
        if isinstance(job, Row):
            self._fingerprints.add(job.fingerprint)
            self.add_errors(job.task_name, errors_of(job))
            self._add_values(former_values(job))
        for key in keys:
            self._tasks[_term(key)].add(job.task_name)
        if whole_words([*self.asked.values(), *keys]).search(job.task_id):
            self._telling_ids.add((job.task_name, job.task_id))

    def add_errors(self, task_name: str, messages: Iterable[str]) -> None:
        self._errors |= dict.fromkeys(filter(None, messages), task_name)

    def _add_arguments(self, envelope: Envelope, parameters: list[str]) -> list[str]:
        """Remember the job's values, and return its keys.

        As for a pause, a job with no label and no guard's key has its arguments as its keys.
        """
        runtime, task = self.runtime, self.runtime.task_named(envelope.task_name)
        args, kwargs, _ = envelope.payload(may_open(runtime, envelope))
        named = by_name(parameters or (parameters_of(task) if task else []), args, kwargs)
        values = [(name, text_of(v)) for name, v in named.items() if not isinstance(v, dict | list)]
        policy = policy_named(runtime, envelope.task_name)
        keys = list(keys_of(runtime, policy, envelope, args, kwargs)) if policy else []
        self._add_values([*values, *keys])
        return [text for _, text in keys or values]

    def _add_values(self, values: Iterable[tuple[object, str]]) -> None:
        for name, text in values:
            self._names[_term(text)].add(name)
            if isinstance(name, str) and len(text) < 255 and re.fullmatch(r"[^\s@]+@[^\s@]+", text):
                self._addresses.add((name, text))

    def has_telling_id(self, row: Row) -> bool:
        return (row.task_name, row.task_id) in self._telling_ids

    def is_named_by(self, pause: Pause) -> bool:
        return pause.key is not None and self._is_task_key(pause.pattern, pause.key)

    def causes(self) -> frozenset[str]:
        """The fingerprints that only erased jobs have."""
        return frozenset(
            each for each in self._fingerprints if not self._any_other(RowFilter(fingerprint=each))
        )

    def breaker_key(self, name: str, key: str) -> str:
        names = {policy.breaker.key for policy in self._breakers.get(name, ()) if policy.breaker}
        return ERASED if self._is_key(key, names, "" if names else name) else key

    def title(self, text: str) -> str:
        """Scrub a title. A batch's title ends with its parts, and any other has a key or a task id in brackets."""
        if batch := re.fullmatch(r"(.*? in (.*?), for )(.*?)((?: and more)?)", text):
            tasks = ["*"] if batch[2].endswith(_MORE) else batch[2].split(", ")
            return batch[1] + self._parts(tasks, batch[3]) + batch[4]
        if (keyed := re.fullmatch(r"(.*?([^\s\[]+))\[(.+)\](.*)", text)) is None:
            return self.remark(text)
        before, name, key, after = keyed.groups()
        if breaker := re.search(r"\bbreaker (.+)", before):
            key = self.breaker_key(breaker[1], key)
        elif (name, key) in self._telling_ids or self._is_task_key(name, key):
            key = ERASED
        return f"{before}[{key}]{after}"

    def error(self, text: str) -> str:
        if text in ("", ERASED):
            return text
        plain = _plain(text)
        for message, head, tail in self._error_ends:
            is_copy = f": {head}" in f": {plain}" and (plain.endswith(tail) or _GAP in plain)
            if is_copy and not self._is_common_error(message):
                return ERASED
        return self.remark(text)

    def remark(self, text: str) -> str:
        """Scrub free text.

        Only what can mean nobody else is removed: an address, a long name, or a number that follows its argument's
        name.
        """
        for name, value in self._addresses:
            if value.lower() in text.lower() and not self._is_shared(value, frozenset([name]), frozenset()):
                text = whole_words([value]).sub(ERASED, text)
        for name, value in self.asked.items() if len(self.asked) == 1 else ():
            noun = re.escape(name.rpartition(".")[2].removesuffix("_id"))
            named = rf"(\b{noun}(?:[_ ]?id)?[\s=:#'\"]{{1,3}}){re.escape(value)}(?![\w-])"
            text = re.sub(named, rf"\1{ERASED}", text, flags=re.IGNORECASE)
            if len(value) >= _DISTINCT and not value.isdigit():
                text = whole_words([value]).sub(ERASED, text)
        return text

    def _parts(self, tasks: list[str], text: str) -> str:
        """Scrub one part, or two with a comma between them. A part can have commas of its own."""

        def without(part: str) -> str:
            return ERASED if any(self._is_task_key(task, part, only_label=True) for task in tasks) else part

        splits = ([text[: comma.start()], text[comma.end() :]] for comma in re.finditer(", ", text))
        changed = (", ".join(map(without, parts)) for parts in chain([[text]], splits))
        return next((each for each in changed if each != text), text)

    def _is_task_key(self, pattern: str, key: str, only_label: bool = False) -> bool:
        name, _, value = key.partition("=")
        if value and self._is_key(value, {name}, ""):
            return True
        if _term(key) not in self._names and _term(key) not in self._tasks:
            return False
        names = set[object]()
        for task in _matching({*self.runtime.app.tasks, pattern}, pattern):
            if policy := policy_named(self.runtime, task):
                specs = (getattr(policy, kind) for kind in SHARED_BY_KEY)
                keys = [each for each in (policy.label, *(spec and spec.key for spec in specs)) if each]
                own = keys[:1] if only_label else keys
                names |= {each.removeprefix(HEADER_LABEL) if isinstance(each, str) else each for each in own}
        is_other_key = bool(only_label and names and self._names.get(_term(key), names).isdisjoint(names))
        return not is_other_key and self._is_key(key, names, pattern)

    def _is_key(self, text: str, names: Iterable[object], pattern: str) -> bool:
        """Whether only erased jobs have this text: under one of these names, or as a key of these tasks."""
        known = self._names.get(_term(text), set())
        own, tasks = (
            known.intersection(names),
            frozenset(_matching(self._tasks.get(_term(text), ()), pattern)),
        )
        return bool(own or tasks) and not self._is_shared(text, frozenset(own or known), tasks)

    def _others_have(self, text: str, names: frozenset[object], tasks: frozenset[str]) -> bool:
        asking = Asking(self.runtime.scope.keyring)
        for wanted in (asking.argument(name, text) for name in names if isinstance(name, str)):
            if self._any_other(RowFilter(arguments=(wanted,))) or self._any_other_parked(wanted, bool):
                return True
        # A key that a function or a header gives is in the index only as the job's part.
        is_computed = any(not isinstance(name, str) for name in names)
        return bool(tasks or is_computed) and (
            self._any_other(RowFilter(tasks=tuple(tasks), part=text))
            or self._any_other_parked(asking.fact("part", text), lambda task: not tasks or task in tasks)
        )

    def _others_failed_with(self, message: str) -> bool:
        rows = self.runtime.need_failures().find(
            RowFilter(tasks=(self._errors[message],), error=message[:_TAIL])
        )
        return any(row.job_id not in self.job_ids and row.exception_message == message for row in rows)

    def _any_other(self, where: RowFilter) -> bool:
        return any(row.job_id not in self.job_ids for row in self.runtime.need_failures().find(where))

    def _any_other_parked(self, wanted: Wanted, is_of: Callable[[str], bool]) -> bool:
        pages = (
            page for store in self.runtime.parking for each in wanted.digits for page in store.with_term(each)
        )
        return any(
            job.about and wanted.is_among(job.about.terms) and is_of(job.task_name)
            for job in chain.from_iterable(pages)
            if job.key.split(".")[1] not in self.job_ids
        )

    @cached_property
    def _breakers(self) -> Mapping[str, list[RetryPolicy]]:
        return policies_by_breaker(self.runtime)

    @cached_property
    def _error_ends(self) -> list[tuple[str, str, str]]:
        """The start and the end of each error. It is cached, so it must not be read until all the jobs are added."""
        return [(each, _plain(each)[:_HEAD], _plain(each)[-_TAIL:]) for each in self._errors]


def errors_of(row: Row) -> list[str]:
    return [row.exception_message, *(event.get("message", "") for event in row.history)]


def former_values(row: Row) -> list[tuple[str, str]]:
    """The argument values that the job had before it was edited."""
    edits = (pair for event in row.history for pair in event.get("values", {}).items())
    return [(name, old.strip("'")) for name, (old, _) in edits if old]


def whole_words(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds any of these texts, but not inside a longer word or a longer address."""
    any_of = "|".join(re.escape(text) for text in texts if 0 < len(text) <= 1000) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?<!\w[.+])(?:{any_of})(?![^\W_])", re.IGNORECASE)


def _term(text: str) -> str:
    """A search term that is the same for a key and for the shortened form in which records store it."""
    return term_of(one_line(text, PART_LIMIT))


def _plain(text: str) -> str:
    """The text in a form that can be compared, however a record has escaped it."""
    return text.replace("\n", "\\n").replace("\t", " ").encode("ascii", "backslashreplace").decode()


def _matching(task_names: Iterable[str], pattern: str) -> set[str]:
    return {name for name in task_names if name == pattern or fnmatchcase(name, pattern)}
