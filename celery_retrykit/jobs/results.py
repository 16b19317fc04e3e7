"""A task's result as text, for when it has to be returned by another run than the one that made it."""

import base64
from typing import Any

from celery import Celery
from kombu import serialization

from celery_retrykit.jobs.envelope import encode


def dump_result(app: Celery, result: object) -> str | None:
    """Content type, encoding and base64 data, with spaces between. None if the result has no encoding."""
    try:
        content_type, encoding, data = encode(result, app.conf.result_serializer)
    except Exception:
        return None
    return f"{content_type} {encoding} {base64.b64encode(data).decode()}"


def load_result(app: Celery, text: str) -> Any:
    content_type, encoding, data = text.split(" ")
    accept = serialization.prepare_accept_content([*app.conf.accept_content, app.conf.result_serializer])
    return serialization.loads(base64.b64decode(data), content_type, encoding, accept=accept)
