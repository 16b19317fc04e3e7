"""Text from errors and messages, made safe to store and to print."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = " [...] "


def clean(text: str, limit: int) -> str:
    """Escape control characters and lone surrogates, and cut out the middle to fit `limit` UTF-8 bytes."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    data = text.encode()
    if len(data) <= limit:
        return text
    half = (limit - len(_GAP)) // 2
    return data[:half].decode(errors="ignore") + _GAP + data[-half:].decode(errors="ignore")


def one_line(text: str, limit: int) -> str:
    return clean(text[: 2 * limit].replace("\n", "\\n").replace("\t", " "), limit)


def count_of(number: int, thing: str = "job") -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
