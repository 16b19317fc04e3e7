"""Finding the values of secret fields in text: forms, headers, connection strings, URLs, JSON, XML and reprs.

The text may be cut short, or quoted inside other text, so it is scanned and not parsed. The time is linear because no
pattern can match or look ahead without a limit, and the scan goes on from where the last value ended.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

#: A quote has backslashes before it in text that is itself quoted, such as JSON inside JSON.
_QUOTE = r"""\\{0,15}["']"""
_NAME_START = r"(?:(?<![\w.%\[\]-])(?!(?<=\\)[nrt])|(?<=\\[nrt]))"
_LINE_BREAK = r"(?:\r?\n|(?:\\{1,4}(?:r|x0d))?(?:\\{1,4}n|\n))"
_FIELD = re.compile(
    rf"""
      (?P<frame>^[ |]{{2,40}})File\ "[^"\n]{{1,500}}",\ line\ [^\n]{{1,300}}\n
        (?=(?P<source>(?:(?P=frame)\ \ [^\n]{{0,500}}\n){{1,10}}))
    | (?P<pem>-----BEGIN\ [A-Z ]{{0,20}}PRIVATE\ KEY-----)
    | \b(?P<bearer>[Bb]earer)\ (?=[\w~+/-]{{8}})
    | <(?=(?P<tag>[\w:.-]{{1,100}})(?P<attributes>(?:\s{{1,40}}[\w:.-]{{1,100}}=[^<>]{{2,500}})?\s?>))
    | {_NAME_START}(?P<name>[\w.%\[\]-]{{1,100}})(?:
          (?P<quoted>{_QUOTE})(?:
              \s{{0,40}}(?::|=>?)\s{{0,40}}
            | ,?\s{{1,40}}(?:{_QUOTE})?[Vv]alue(?:{_QUOTE})?\ ?[:=]\ ?
            | ,{_QUOTE}[Vv]alue{_QUOTE}:
            | (?P<pair>,\ ?)(?=b?{_QUOTE})
            | (?P<content>>|{_LINE_BREAK}{{2}})
          )
        | \ {{0,20}}(?P<equals>=>?)(?!=)(?:(?<=[ =>]{{2}})\ {{1,20}}|\ (?=b?{_QUOTE}))?
        | (?P<colon>:)\ {{0,20}}
      )
    | (?<![\w-])(?P<option>--[\w-]{{1,100}})\ (?!-)
    """,
    re.VERBOSE | re.MULTILINE,
)
# The second form is for a password with a character that should have been escaped.
_URL_USER = re.compile(
    r"""(?<=://)(?:[^\s/?#'"]{1,2000}|[\w.-]{0,100}:(?!\d{1,5}[/?#])[^\s@'":]{1,200})(?=@)"""
)
_ENCODED_SIGN = re.compile(r"%3[ADEade]")
_ENCODED_RUN = re.compile(r"(?<![\w.~+%*-])[\w.~+%*-]{8,100000}")
_CHILD_ELEMENT = re.compile(r"(?:\s|\\{1,4}[nrt]){0,100}<")
_CLOSING_TAG = re.compile(r"</([\w:.-]{1,100})\s?>")

_OPENING = re.compile(rf"[bu]?(?P<quote>{_QUOTE})|(?P<bracket>[\[{{(])")
_NO_VALUE = re.compile(r"(?:null|none|true|false)(?![^\s,;&)\]}'\"\\])", re.IGNORECASE)
_AFTER_QUOTE = r"""(?![^\s,;:.&)\]}>/\\'"])"""
_QUOTE_OR_LINE_END = re.compile(rf"""(?<!\\)(\\{{0,64}})(["']){_AFTER_QUOTE}|\n""")
_BRACKET_OR_QUOTE = re.compile(rf"[\[\]{{}}()]|{_QUOTE}")
_LINE_END = rf"\r|{_LINE_BREAK}|{_QUOTE}{_AFTER_QUOTE}|</"
_END_OF_LINE = re.compile(_LINE_END)
_END_OF_PHRASE = re.compile(rf"{_LINE_END}|, [\w-]{{1,100}}: ")
_END_OF_WORD = re.compile(rf"{_LINE_END}|[,;)\]}}]{{0,3}}(?:\s|\Z)|[&;,](?=[\w.%\[\] -]{{1,100}}=)")
_END_IN_QUERY = re.compile(rf"{_LINE_END}|[\s&#]")
_END_OF_LITERAL = re.compile(r"""[\s,\]})'"\\]""")
_END_OF_PEM = re.compile("-----END ")
#: In `Server=db;Password=two words;`, only the semicolon ends a value.
_UP_TO_SEMICOLON = re.compile(r"""[^;=\n'"]{1,200}(?=;[\w ]{1,40}=)""")
_LAST_SETTING = re.compile(r"""[^;=\n'"]{1,200}(?=;|\Z)""")

_HEADER = re.compile(r"(?i:(?:proxy-)?authorization|(?:set-)?cookie|x-.{1,100})|[A-Z]\w{0,50}-[A-Z].{0,100}")
_CLASS_NAME = re.compile(r"[A-Z]\w{0,100}[a-z][A-Z]\w{0,100}|[A-Z]{2,10}[a-z]{1,50}")
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,19}[.,:;!]?(?!\S)")
_PORT = re.compile(r"\d{1,5}\b")
_WORD_BEFORE = re.compile(r"([A-Za-z]{1,20}) \Z")
_NAME_PIECE = re.compile(r"[.\[\]]")
#: Most arguments are such a word or number. It has no sign that could end a field's name.
_ONE_WORD = re.compile(r"[\w.@-]{0,200}")
_MOST_DECODINGS = 2


class Found(NamedTuple):
    start: int
    end: int
    #: As it is written there, or as it is once the text around it is decoded.
    value: str


def secrets_in(
    text: str, is_secret: Callable[[str], bool], decodings: int = _MOST_DECODINGS
) -> Iterator[Found]:
    """They come in no order, and may overlap."""
    if _ONE_WORD.fullmatch(text):
        return
    for user in _URL_USER.finditer(text):
        yield Found(*user.span(), user[0].partition(":")[2] or user[0])
    yield from _Scan(text, is_secret).fields()
    if decodings and _ENCODED_SIGN.search(text):  # such as JSON, or another URL, in a form's field
        for run in _ENCODED_RUN.finditer(text):
            if _ENCODED_SIGN.search(run[0]):
                inner = secrets_in(unquote_plus(run[0]), is_secret, decodings - 1)
                yield from (Found(*run.span(), each.value) for each in inner)


class _Scan:
    def __init__(self, text: str, is_secret: Callable[[str], bool]) -> None:
        self.text, self.is_secret = text, is_secret
        #: Where the lines of source code under a traceback's frame end. `token=token` is no secret there.
        self.source_end = 0

    def fields(self) -> Iterator[Found]:
        at = 0
        while field := _FIELD.search(self.text, at):
            start, end = self._value_of(field) or (field.end(), field.end())
            if end > start:
                yield Found(start, end, self.text[start:end])
            at = end

    def _value_of(self, field: re.Match[str]) -> tuple[int, int] | None:
        start = field.end()
        if field["frame"]:
            self.source_end = field.end("source")
            return None
        if field["pem"]:
            return self._until(_END_OF_PEM, start)
        if field["tag"]:
            return self._element(field["tag"], field.end("attributes"))
        if field["bearer"]:
            return None if _PLAIN_WORD.match(self.text, start) else self._until(_END_OF_WORD, start)
        before = self.text[max(field.start() - 24, 0) : field.start()]
        if not self._names_a_secret(field, before) or _NO_VALUE.match(self.text, start):
            return None
        if field["content"]:
            return self._until(_END_OF_LINE, start)
        opening = _OPENING.match(self.text, start)
        if opening and opening["quote"]:
            return opening.end(), self._closing_quote(opening["quote"], opening.end())[0]
        if start < self.source_end:
            return None
        if field["colon"] and not (opening and not _CLASS_NAME.fullmatch(field["name"].rpartition(".")[2])):
            return self._after_colon(field["name"], before, start)
        if opening:
            return start, self._closing_bracket(start)
        return self._until(_END_OF_LITERAL, start) if field["quoted"] else self._after_equals(before, start)

    def _names_a_secret(self, field: re.Match[str], before: str) -> bool:
        name = unquote(field["name"] or field["option"])
        last = _NAME_PIECE.split(name.rstrip("]"))[-1]
        if field["pair"] and not (name.startswith("--") or before.rstrip("b\\'\"").endswith(("(", "["))):
            return False
        if field["colon"] and last.endswith(("Error", "Exception", "Warning")):
            return False
        if self.is_secret(last) or (not field["colon"] and self.is_secret(name)):
            return True
        if name.lower() not in ("key", "number"):
            return False
        word = _WORD_BEFORE.search(before)  # as in "API key"
        if word:
            return self.is_secret(f"{word[1]} {name}") and not self.is_secret(word[1])
        return name.lower() == "key" and before.endswith(("?", "&", ";"))

    def _after_equals(self, before: str, start: int) -> tuple[int, int]:
        if before.endswith(("?", "&")):
            return self._until(_END_IN_QUERY, start)
        _, end = self._until(_END_OF_WORD, start)
        is_setting = before.rstrip(" ").endswith(";")
        setting = (_LAST_SETTING if is_setting else _UP_TO_SEMICOLON).match(self.text, start)
        return start, max(end, setting.end() if setting else 0)

    def _after_colon(self, name: str, before: str, start: int) -> tuple[int, int] | None:
        """A colon also follows a host, an error's class, and the last word of "Invalid token: it has expired"."""
        if before.endswith(("/", "@")) or (self.text[start - 1] == ":" and _PORT.match(self.text, start)):
            return None
        if _HEADER.fullmatch(name):
            return self._until(_END_OF_LINE, start)
        if _WORD_BEFORE.search(before) or _CLASS_NAME.fullmatch(name.rpartition(".")[2]):
            return None if _PLAIN_WORD.match(self.text, start) else self._until(_END_OF_WORD, start)
        return self._until(_END_OF_PHRASE, start)

    def _element(self, tag: str, start: int) -> tuple[int, int] | None:
        if not self.is_secret(tag.rpartition(":")[2]) or self.text[start - 2] == "/":
            return None
        closings = self._closing_tags.get(tag, [])
        if (index := bisect_left(closings, start)) < len(closings):
            return start, closings[index]
        if _CHILD_ELEMENT.match(self.text, start):  # the text was cut short
            return start, len(self.text)
        # It was cut short in its value, or is a placeholder such as <token>.
        return None if self.text[start : start + 1] in " .,'\"" else self._until(_END_OF_LINE, start)

    @cached_property
    def _closing_tags(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for tag in _CLOSING_TAG.finditer(self.text):
            places[tag[1]].append(tag.start())
        return places

    def _until(self, end: re.Pattern[str], start: int) -> tuple[int, int]:
        found = end.search(self.text, start)
        return start, found.start() if found else len(self.text)

    def _closing_quote(self, opening: str, at: int) -> tuple[int, int]:
        """Its start and its end. Each level of quoting doubles the backslashes, and adds one before a quote."""
        escapes = len(opening) - 1
        while found := _QUOTE_OR_LINE_END.search(self.text, at):
            if found[0] == "\n":
                return found.start(), found.start()
            if found[2] == opening[-1] and len(found[1]) % (2 * escapes + 2) == escapes:
                return found.end() - len(opening), found.end()
            at = found.end()
        return len(self.text), len(self.text)

    def _closing_bracket(self, at: int) -> int:
        depth = 0
        while found := _BRACKET_OR_QUOTE.search(self.text, at):
            at = found.end()
            if found[0][-1] in "'\"":
                at = self._closing_quote(found[0], at)[1]
            elif (depth := depth + (1 if found[0] in "[{(" else -1)) == 0:
                return at
        return len(self.text)
