"""The patch "redis-client": kombu makes a client for each command to Redis, and a command for each message."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from secrets import token_hex
from typing import Any

from kombu.transport import redis, virtual
from kombu.utils.json import JSONEncoder

from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.publisher import Publisher
from celery_retrykit.stores.redis.direct import DirectConnections
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses

_to_json = JSONEncoder(check_circular=False).encode


def probe() -> None:
    uses(redis.Channel, "_put", "conn_or_acquire", "_get_message_priority", "_q_for_pri", "lpush", "dumps")
    uses(virtual.Channel, "_inplace_augment_message", "body_encoding", "delivery_tag", "delivery_info")
    uses(virtual.Channel, "prepare_message", "content-encoding", "content-type", "priority")


def install(worker: Worker) -> None:
    speed_up(worker.runtime.publisher)
    worker.on_connect.append(keep_one_client)


def speed_up(publisher: Publisher) -> None:
    publisher.prepare_channel, publisher.push = keep_one_client, _push


def _push(channel: Any, messages: Sequence[tuple[Envelope, dict[str, Any]]], taken: list[bool]) -> None:
    """Writes what kombu would, with one command for each list."""
    lists: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
    tag = token_hex(12)
    for number, (envelope, headers) in enumerate(messages):
        if not taken[number]:
            key, entry = _key_and_entry(channel, envelope, headers, f"{tag}-{number}")
            lists[key][number] = entry
    direct = vars(channel).get("retrykit_direct") or vars(channel).setdefault(
        "retrykit_direct", DirectConnections(channel.pool)
    )
    for key, entries in lists.items():
        direct.call("LPUSH", channel.global_keyprefix + key, *entries.values())
        for number in entries:
            taken[number] = True


def _key_and_entry(channel: Any, envelope: Envelope, headers: dict[str, Any], tag: str) -> tuple[str, bytes]:
    queue = envelope.route.routing_key
    properties = {"delivery_mode": 2, "priority": 0, **envelope.properties, "body_encoding": "base64"}
    properties["delivery_info"] = {"exchange": "", "routing_key": queue}
    properties["delivery_tag"] = tag
    message = {
        "body": b64encode(envelope.body).decode(),
        "content-encoding": envelope.content_encoding,
        "content-type": envelope.content_type,
        "headers": headers,
        "properties": properties,
    }
    key = channel._q_for_pri(queue, channel._get_message_priority(message, reverse=False))
    return key, _to_json(message).encode()


def keep_one_client(channel: Any) -> None:
    make = channel.conn_or_acquire
    if not isinstance(make, partial):
        with make() as client:
            channel.conn_or_acquire = partial(_given_or, client)


def _given_or(kept: Any, client: Any = None) -> AbstractContextManager[Any]:
    return nullcontext(client or kept)
