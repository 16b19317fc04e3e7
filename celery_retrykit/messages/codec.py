"""The stored form of a message, and of a result. Whatever a store keeps of a job's data passes through here."""

import base64
from typing import Any

from celery import Celery
from kombu import serialization
from kombu.utils import json

from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage, encode
from celery_retrykit.messages.routes import Route

ENVELOPE_FORMAT = 1


class Codec:
    def __init__(self, app: Celery) -> None:
        self.app = app

    def dump(self, envelope: Envelope) -> bytes:
        """One line of JSON, then the body."""
        head = {
            "v": ENVELOPE_FORMAT,
            "content_type": envelope.content_type,
            "content_encoding": envelope.content_encoding,
            "headers": envelope.headers,
            "properties": envelope.properties,
            "route": envelope.route.model_dump(exclude=set() if envelope.route.kind else {"kind"}),
            "compression": envelope.compression,
        }
        return b"%b\n%b" % (json.dumps(head, default=_as_json).encode(), envelope.body)

    def load(self, data: bytes) -> Envelope:
        line, _, body = data.partition(b"\n")
        try:
            head = json.loads(line)
            if (version := head.pop("v")) <= ENVELOPE_FORMAT:
                return Envelope(body, **{**head, "route": Route(**head["route"])})
        except Exception as error:
            raise UnreadableMessage(f"The stored message is damaged ({type(error).__name__}).") from error
        raise NewerFormat(f"The message was stored in format {version}. Upgrade retrykit to open it.")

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


def _as_json(value: object) -> Any:
    """A header that JSON cannot hold is kept as text, since the job must be stored whatever its headers are."""
    try:
        return json.JSONEncoder().default(value)
    except TypeError:
        return repr(value)
