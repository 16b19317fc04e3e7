"""What a store keeps beside a job's message, so that people can list the job and find it without opening that.

A *term* is 15 hex digits, followed by the path of the argument that it is from, if any. The first 12 stand for a
text in any letter case, and the last 3 for its exact spelling.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from celery_retrykit.capture import digest
from celery_retrykit.stores.sealing import Keyring

INDEX_FORMAT = 1
DIGITS, _LENIENT = 15, 12
PATH_LIMIT = 100
PART_LIMIT = 100
#: A task id is found by this many of its first characters, or more.
SHORTEST_PREFIX = 4

_WORD = re.compile(r"\w[\w.+-]{0,63}@[\w.-]+\w|[^\W_]+")
#: Email addresses and UUIDs, which mean the same in any letter case.
_CASELESS = re.compile(r"[^\s@]+@[^\s@]+|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class About:
    #: The arguments by name, masked and cut short, as JSON.
    preview: str = ""
    #: Whose job it is, such as a partner's name. It tells apart the jobs of one incident.
    part: str = ""
    terms: tuple[str, ...] = ()
    #: A stores.outlines.Outline, which has its own version. Empty for a job that stands alone.
    outline: str = ""

    def dump(self, keyring: Keyring) -> str:
        texts = {"preview": keyring.seal(self.preview), "part": keyring.seal(self.part)}
        outline = {"outline": self.outline} if self.outline else {}
        return json.dumps({"v": INDEX_FORMAT, **texts, "terms": self.terms, **outline})

    @classmethod
    def load(cls, text: str | bytes | None, keyring: Keyring) -> Self | None:
        fields = json.loads(text or "{}")
        if fields.get("v") != INDEX_FORMAT:
            return None
        return cls(
            preview=keyring.open(fields["preview"]),
            part=keyring.open(fields["part"]),
            terms=tuple(fields["terms"]),
            outline=fields.get("outline", ""),
        )


#: The term of a job some of whose values are not indexed. An erasure opens every job that has it.
INCOMPLETE = "0" * DIGITS + "_"


def spellings(term: str, keyring: Keyring) -> tuple[str, ...]:
    """Each form in which a term, or its first digits, may be stored.

    The form to write comes first. There is one for each encryption key, and one for no key.
    """
    digits, path = term[:DIGITS], term[DIGITS:]
    keyed = (
        hash_(digits[:_LENIENT])[:_LENIENT] + hash_(digits)[: len(digits) - _LENIENT]
        for hash_ in keyring.hashes()
    )
    return tuple(each + path for each in (*keyed, digits))


def text_of(value: object) -> str:
    """A value as a person would type it."""
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return str(value).strip()


def term_of(text: str, path: str = "") -> str:
    folded = text.casefold()
    return digest(folded)[:_LENIENT] + digest(folded if _CASELESS.fullmatch(text) else text)[:3] + path


def facet(kind: str, text: str) -> str:
    """The term for a property of a job, such as its task. It never equals the term of an argument's value."""
    return digest(kind, text)[:DIGITS]


def id_facet(task_id: str) -> str:
    """The term for an id's first eight characters or, if it has fewer, its first four."""
    return facet("id", task_id[: 8 if len(task_id) >= 8 else SHORTEST_PREFIX].lower())


def words_in(text: str) -> list[str]:
    return list(dict.fromkeys(_WORD.findall(text.casefold())))


def path_of(names: Iterable[object]) -> str:
    plain = (re.sub(r"\[\d+\]$", "", text_of(name)).lower() for name in names)
    return ascii(".".join(plain))[1:-1][-PATH_LIMIT:] or "_"


@dataclass(frozen=True, slots=True)
class Wanted:
    """The terms that a search asks for."""

    #: A matching term starts with one of these.
    digits: tuple[str, ...]
    #: Its path ends with this name.
    name: str = ""
    #: A regular expression for the paths that have become secret since they were indexed.
    secret: str = ""

    def is_among(self, terms: Iterable[str]) -> bool:
        return any(self._admits(term[DIGITS:]) for term in terms if term.startswith(self.digits))

    def _admits(self, path: str) -> bool:
        is_secret = self.secret and re.search(self.secret, path)
        return not is_secret and (not self.name or f".{path}".endswith(f".{self.name}"))


class Asking:
    """Turns what a person searches for into the terms to look up."""

    def __init__(self, keyring: Keyring, secret_names: Iterable[str] = ()) -> None:
        self.keyring, self.secret = keyring, _secret_paths(secret_names)

    def value(self, text: str) -> Wanted:
        return Wanted(spellings(term_of(text)[:_LENIENT], self.keyring), "", self.secret)

    def argument(self, name: str, value: Any) -> Wanted:
        return Wanted(spellings(term_of(text_of(value)), self.keyring), path_of([name]), self.secret)

    def word(self, text: str) -> Wanted:
        """A word of the error, of the task's name, or inside an argument."""
        return Wanted(spellings(facet("word", text), self.keyring), "", self.secret)

    def fact(self, kind: str, text: str) -> Wanted:
        return Wanted(spellings(facet(kind, text), self.keyring))


def _secret_paths(names: Iterable[str]) -> str:
    """A regular expression for `Wanted.secret`, made from names and globs. Every database reads it as Python does."""
    globs = {"*": "[^.]*", "?": "[^.]"}
    patterns = (
        re.sub(
            r"\W", lambda sign: globs.get(sign[0], f"[{sign[0]}]" if sign[0] == "." else "."), path_of([name])
        )
        for name in names
    )
    return f"(^|[.])({joined})([.]|$)" if (joined := "|".join(patterns)) else ""
