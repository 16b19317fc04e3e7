"""What a person has typed to find a job."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.errors import brief
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import RowFilter
from celery_retrykit.stores.index import SHORTEST_PREFIX, Asking, Wanted, words_in
from celery_retrykit.text import one_line

_LONGEST_QUERY, _MOST_WORDS = 1000, 8
_NAMED = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''", "\u200b\u200e\u200f\ufeff")


@dataclass(frozen=True)
class Word:
    """One of the things that a job must have: as an argument or inside one, at the start of its id, or in its error."""

    #: The word without the punctuation around it.
    text: str
    #: A job that has any one of these terms is an exact match.
    exact: tuple[Wanted, ...]
    #: Otherwise a job must have all of these terms. They are the words into which a text is split.
    pieces: tuple[Wanted, ...]

    @property
    def id_prefix(self) -> str | None:
        return self.text if len(self.text) >= SHORTEST_PREFIX else None

    def is_among(self, terms: tuple[str, ...]) -> bool:
        has_all_pieces = bool(self.pieces) and all(wanted.is_among(terms) for wanted in self.pieces)
        return has_all_pieces or any(wanted.is_among(terms) for wanted in self.exact)


def asking(runtime: Runtime) -> Asking:
    return Asking(runtime.scope.keyring, runtime.settings.REDACT)


def argument(runtime: Runtime, name: str, value: object) -> Wanted:
    return asking(runtime).argument(name, value)


def split_argument(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise RequeueError(f"{brief(text)} is not an argument. Write NAME=VALUE, such as order_id=4711.")
    return name, value


def typed_argument(text: str) -> tuple[str, str]:
    """Parse `name=value` as a person typed it. The value may have the quotes with which lists show it."""
    name, value = split_argument(text)
    plain = value.translate(_QUOTES)
    is_quoted = len(plain) > 1 and plain[0] == plain[-1] and plain[0] in "'\""
    return name, plain[1:-1] if is_quoted else value


def parse(runtime: Runtime, query: str) -> list[Word]:
    """Split a query into its words. Raises RequeueError if it is too long."""
    if len(query) > _LONGEST_QUERY:
        raise RequeueError(f"A search has at most {_LONGEST_QUERY:,} characters.")
    query = re.sub(r"(?<=\w) ?= ?", "=", " ".join(query.translate(_QUOTES).split()))
    lexer = shlex.shlex(query + '"' * (query.count('"') % 2), posix=True)
    lexer.whitespace_split, lexer.quotes, lexer.escape, lexer.commenters = True, '"', "", ""
    if len(texts := [text for text in lexer if text.strip()]) > _MOST_WORDS:
        texts = [query]  # such as a whole line of an error
    ask = asking(runtime)
    # A value of several words is also found without quotes around it.
    whole = ask.value(query) if len(texts) > 1 else None
    return [_word(one_line(text, 4 * _LONGEST_QUERY), ask, whole) for text in texts]


def _word(typed: str, ask: Asking, whole: Wanted | None) -> Word:
    text = typed.lstrip("#'(<[").rstrip(".,;:!?')>]") or typed
    exact = [ask.value(each) for each in dict.fromkeys((typed, text))]
    if named := _NAMED.fullmatch(text):
        exact.append(ask.argument(named[1], named[2].strip("'")))
    pieces = [] if named else [ask.word(piece) for piece in words_in(text)[:_MOST_WORDS]]
    return Word(text, (*exact, *filter(None, [whole])), tuple(pieces))


def may_be_cut_short(id_: str) -> bool:
    """Whether this may be only the start of an id. `order-1` is a whole id, and not the start of `order-12`."""
    return len(id_) >= SHORTEST_PREFIX and (not id_[-1].isdigit() or bool(re.fullmatch("[0-9a-f-]+", id_)))


def whole_ids(runtime: Runtime, ids: Iterable[str]) -> tuple[str, ...]:
    """Complete each id that is the start of one row's id. Raises RequeueError if it is the start of several."""
    store, found = runtime.need_failures(), []
    for id_ in ids:
        if may_be_cut_short(id_) and not any(store.find(RowFilter(ids=(id_,)))):
            rows = islice(store.find(RowFilter(prefixes=(id_,))), 20)
            id_ = only_one(id_, {row.task_id if row.task_id.startswith(id_) else row.job_id for row in rows})
        found.append(id_)
    return tuple(found)


def only_one(prefix: str, ids: set[str]) -> str:
    if len(ids) > 1 and prefix not in ids:
        raise RequeueError(f"Several ids start with {brief(prefix)}. Name one: {', '.join(sorted(ids)[:5])}")
    return prefix if prefix in ids else next(iter(ids), prefix)
