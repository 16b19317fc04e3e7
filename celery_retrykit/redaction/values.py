"""Recognising a job's secrets wherever a text quotes them, whole or in part."""

import html
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote, unquote_plus

MASK = "********"

_MOST_VALUES = 2000
_FEW_VALUES = 50
#: A shorter secret is recognised only as a word by itself.
_SHORT = 4
#: So many characters in a row of a secret are a quotation of it. If they are a plain word, it takes more.
_PIECE, _PIECE_OF_A_WORD = 8, 12
#: With more pieces than this, only the two ends of each further secret are learnt.
_MOST_PIECES, _END = 100_000, 32

_PLAIN_WORD = re.compile(r"[\W_]?[A-Za-z][a-z]*[\W_]?")
#: What a secret has in common with harmless values: a URL's scheme and host, an address's domain, a header's scheme.
_COMMON = re.compile(
    r"\A\w{1,20}://(?:[\w.-]{1,250}(?=/|\Z))?|@[\w-]{1,63}\.[\w.-]{1,250}|\A(?:Bearer|Basic) "
)
#: The values inside a piece of JSON or XML.
_LEAF = re.compile(
    r"""["']([^"'\n]{1,4000})["'](\s?:)?|>([^<>]{1,4000})<|(?<=[\s:,\[])(\d{3,40})(?=[\s,\]}])"""
)
_WORD_CHARACTER = re.compile(r"\w")


class KnownValues:
    def __init__(self) -> None:
        self._values: set[str] = set()
        #: For the first characters of each value, the lengths of the values that start so.
        self._lengths: dict[str, set[int]] = {}
        self._start_sizes: set[int] = set()
        self._pieces: set[str] = set()

    @property
    def is_full(self) -> bool:
        return len(self._values) >= _MOST_VALUES

    def add(self, secret: str) -> None:
        if secret in self._values:
            return
        for value in _spellings(secret):
            self._values.add(value)
            self._start_sizes.add(min(len(value), _SHORT))
            self._lengths.setdefault(value[:_SHORT], set()).add(len(value))
        has_room = len(self._pieces) + len(secret) <= _MOST_PIECES
        for part in _COMMON.split(secret) if has_room else (secret[:_END], secret[-_END:]):
            for value in _spellings(part):
                pieces = (value[at : at + _PIECE] for at in range(len(value) - _PIECE + 1))
                self._pieces.update(piece for piece in pieces if piece == piece.strip())

    def places_in(self, text: str) -> Iterator[tuple[int, int]]:
        if not self._values:
            return
        for start, end in self._whole(text):
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if end - start >= _SHORT or not _WORD_CHARACTER.search(neighbours):
                yield start, end
        for start, end in self._in_part(text):
            if end - start >= _PIECE_OF_A_WORD or not _PLAIN_WORD.fullmatch(text, start, end):
                yield start, end

    def _whole(self, text: str) -> Iterator[tuple[int, int]]:
        """In a time that grows with the text, and not with the number of secrets."""
        if len(self._values) <= _FEW_VALUES:
            for value in self._values:
                end = 0
                while (start := text.find(value, end)) >= 0:
                    yield start, (end := start + len(value))
            return
        for size in self._start_sizes:
            start = 0
            while start < len(text):
                lengths = self._lengths.get(text[start : start + size], ())
                found = max((n for n in lengths if text[start : start + n] in self._values), default=0)
                if found:
                    yield start, min(start + found, len(text))
                start += found or 1

    def _in_part(self, text: str) -> Iterator[tuple[int, int]]:
        start = end = 0
        for at in range(len(text) - _PIECE + 1) if self._pieces else ():
            if text[at : at + _PIECE] in self._pieces:
                if at >= end:
                    if end:
                        yield start, end
                    start = at
                end = at + _PIECE
        if end:
            yield start, end


def readings(written: str) -> Iterator[str]:
    """What a task gets when it decodes a secret that stands in text. A list, an object or an element has several."""
    parts = [written := written.replace("<![CDATA[", "").replace("]]>", "")]
    if written.lstrip()[:1] in ("[", "{", "(", "<"):
        leaves = [leaf[1] or leaf[3] or leaf[4] for leaf in _LEAF.finditer(written) if not leaf[2]]
        parts = leaves or [written.strip("[]{}()")]
    for part in parts:
        yield from {part, unquote_plus(part), html.unescape(part) if len(part) < 4000 else part}
        with suppress(ValueError):
            yield json.loads(f'"{part}"')


def _spellings(secret: str) -> set[str]:
    """The forms in which a value reaches error text."""
    forms = {secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret)}
    data = secret.encode(errors="replace")
    forms |= {quote(data), quote(data, safe=""), quote_plus(data)}
    scheme, _, rest = secret.partition(" ")
    if scheme.lower() in ("bearer", "basic", "token"):
        forms.add(rest)
    return {form for form in forms if form.strip() and form not in MASK}
