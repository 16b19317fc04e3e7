"""Text from errors and messages, made safe to store and to print."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
#: Text that is encrypted (stores/sealing.py), with its key's id.
SEALED = "sealed:1:"
SEALED_TEXT = re.compile(SEALED + r"([0-9a-f]{8}):([A-Za-z0-9_=-]{36,})~")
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
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def explained(text: str) -> str:
    """For people: what could not be decrypted says so."""
    return (
        SEALED_TEXT.sub(r"(encrypted with the key \1, which this process lacks)", text)
        if SEALED in text
        else text
    )
