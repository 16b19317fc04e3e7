"""The stored form of a message, and of a result. Whatever a store keeps of a job's data passes through here."""

import base64
from json import loads as _plain_json
from typing import Any

from celery import Celery
from kombu import serialization
from kombu.utils import json

from celery_retrykit.messages.envelope import Envelope, MissingKey, NewerFormat, UnreadableMessage, encode
from celery_retrykit.messages.routes import route_from
from celery_retrykit.stores.sealing import Keyring

#: Format 2 is a line that names a key, and then format 1 encrypted with it. Without a key, format 1 is written.
ENVELOPE_FORMAT, _PLAIN = 2, 1


class Codec:
    def __init__(self, app: Celery, keyring: Keyring) -> None:
        self.app, self.keyring = app, keyring

    def dump(self, envelope: Envelope) -> bytes:
        """One line of JSON, then the body."""
        head = {
            "v": _PLAIN,
            "content_type": envelope.content_type,
            "content_encoding": envelope.content_encoding,
            "headers": envelope.headers,
            "properties": envelope.properties,
            "route": envelope.route.model_dump(exclude=set() if envelope.route.kind else {"kind"}),
            "compression": envelope.compression,
        }
        data = b"%b\n%b" % (json.dumps(head, default=_as_json).encode(), envelope.body)
        return self._first_line + self.keyring.encrypt(data) if self.keyring else data

    def load(self, data: bytes) -> Envelope:
        line, _, body = data.partition(b"\n")
        try:
            head = from_json(line)
            if (version := head.pop("v")) <= _PLAIN:
                return Envelope(body, **{**head, "route": route_from(head["route"])})
            if version == ENVELOPE_FORMAT and head.get("key") in self.keyring:
                return self.load(self.keyring.decrypt(head["key"], body))
        except Exception as error:
            raise UnreadableMessage(f"The stored message is damaged ({type(error).__name__}).") from error
        if version == ENVELOPE_FORMAT and "key" in head:
            raise MissingKey(
                f"The message is encrypted with the key {head['key']}, which is not in ENCRYPTION_KEYS here."
            )
        raise NewerFormat(f"The message was stored in format {version}. Upgrade retrykit to open it.")

    def has_current_key(self, data: bytes) -> bool:
        return data.startswith(self._first_line)

    @property
    def _first_line(self) -> bytes:
        return f'{{"v": {ENVELOPE_FORMAT}, "key": "{self.keyring.id}"}}\n'.encode()

    def dump_result(self, result: object) -> str | None:
        """Content type, encoding and base64 data, with spaces between. None if the result has no encoding."""
        try:
            content_type, encoding, data = encode(result, self.app.conf.result_serializer)
        except Exception:
            return None
        return f"{content_type} {encoding} {base64.b64encode(data).decode()}"

    def load_result(self, text: str) -> Any:
        content_type, encoding, data = text.split(" ")
        conf = self.app.conf
        accept = serialization.prepare_accept_content([*conf.accept_content, conf.result_serializer])
        return serialization.loads(base64.b64decode(data), content_type, encoding, accept=accept)


def from_json(data: bytes) -> Any:
    """As kombu reads JSON. Its look at each object for a type of its own takes longer than the parsing."""
    return json.loads(data) if b"__type__" in data else _plain_json(data.decode())


def _as_json(value: object) -> Any:
    """A header that JSON cannot hold is kept as text, since the job must be stored whatever its headers are."""
    try:
        return json.JSONEncoder().default(value)
    except TypeError:
        return repr(value)
