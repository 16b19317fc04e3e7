"""Encrypting what is stored. The cipher is the cryptography package's AES-SIV, which also detects any change.

A sealed text is `sealed:1:<the key's id>:<base64>~`, and can stand inside another. A process that lacks its key leaves
it as it is, and so stores it again unharmed.
"""

import base64
import hashlib
import hmac
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from celery_retrykit.text import SEALED, SEALED_TEXT

_NONCE = 12


class _Key:
    def __init__(self, secret: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        material = HKDF(SHA256(), 100, None, b"retrykit 1").derive(secret.encode(errors="surrogateescape"))
        self.cipher, self.for_hashes, self.id = AESSIV(material[:64]), material[64:96], material[96:].hex()

    def encrypt(self, data: bytes, is_alike: bool = False) -> bytes:
        nonce = bytes(_NONCE) if is_alike else os.urandom(_NONCE)
        return nonce + self.cipher.encrypt(data, [nonce])

    def seal(self, text: str, is_alike: bool) -> str:
        data = self.encrypt(text.encode(errors="surrogatepass"), is_alike)
        return f"{SEALED}{self.id}:{base64.urlsafe_b64encode(data).decode()}~"

    def hash(self, text: str) -> str:
        return hmac.new(self.for_hashes, text.encode(), hashlib.sha256).hexdigest()


class Keyring:
    """The first key encrypts, and all decrypt. With none, everything stays as it is."""

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        self._keys = {key.id: key for key in map(_Key, secrets)}
        self._first = next(iter(self._keys.values()), None)
        #: The id of the key that encrypts.
        self.id = self._first.id if self._first else None

    def __bool__(self) -> bool:
        return self._first is not None

    def __iter__(self) -> Iterator[str]:
        """The ids of its keys."""
        return iter(self._keys)

    def encrypt(self, data: bytes) -> bytes:
        assert self._first
        return self._first.encrypt(data)

    def decrypt(self, key_id: str, data: bytes) -> bytes:
        """Raises if the key is not here, or the data has been changed."""
        return self._keys[key_id].cipher.decrypt(data[_NONCE:], [data[:_NONCE]])

    def seal(self, text: str, is_alike: bool = False) -> str:
        """With `is_alike`, equal texts stay equal, so that a database can group them."""
        if self._first is None or not text or SEALED_TEXT.fullmatch(text):
            return text
        return self._first.seal(text, is_alike)

    def open(self, text: str) -> str:
        return SEALED_TEXT.sub(self._opened, text) if SEALED in text else text

    def _opened(self, token: re.Match[str]) -> str:
        with suppress(Exception):
            data = self.decrypt(token[1], base64.urlsafe_b64decode(token[2]))
            return self.open(data.decode(errors="surrogatepass"))
        return token[0]

    def spellings(self, text: str) -> list[str]:
        """Each form in which a text that was sealed with `is_alike` may be stored."""
        return [text, *(key.seal(text, True) for key in self._keys.values() if text)]

    def hashes(self) -> list[Callable[[str], str]]:
        """A keyed hash for each key, the one to write with first."""
        return [key.hash for key in self._keys.values()]


def changed(value: Any, names: frozenset[str], change: Callable[[str], str], is_named: bool = False) -> Any:
    """A copy of JSON data, with that change made to every text that is under one of these names."""
    if isinstance(value, dict):
        return {name: changed(item, names, change, is_named or name in names) for name, item in value.items()}
    if isinstance(value, list):
        return [changed(item, names, change, is_named) for item in value]
    return change(value) if is_named and isinstance(value, str) else value
