"""All that a site has stored, as someone with a backup would see it."""

import base64
import re
from contextlib import suppress

from django.db import connection


def dump(site):
    """Its tables and retrykit's Redis keys, and whatever base64 in them stands for."""
    text = b"\n".join([*_tables(site), *_keys(site)])
    decoded = []
    for run in re.findall(rb"[\w+/-]{16,}={0,2}", text):
        with suppress(ValueError):
            decoded.append(base64.urlsafe_b64decode(run + b"=="))
    return b"\n".join([text, *decoded]).decode(errors="replace").lower()


def _tables(site):
    for table in connection.introspection.table_names() if site.config["database"] else ():
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            for row in cursor.fetchall():
                for cell in row:
                    data = bytes(cell) if isinstance(cell, bytes | memoryview) else str(cell).encode()
                    yield table.encode() + b" " + data


def _keys(site):
    redis = site.runtime.redis
    for key in redis.scan_iter(f"*{site.runtime.prefix}*") if redis else ():
        read = {
            b"string": lambda key: [redis.get(key) or b""],
            b"hash": lambda key: [b" ".join(pair) for pair in redis.hgetall(key).items()],
            b"zset": lambda key: redis.zrange(key, 0, -1),
            b"list": lambda key: redis.lrange(key, 0, -1),
            b"set": redis.smembers,
            b"none": lambda key: [],
        }[redis.type(key)]
        yield from (key + b" " + value for value in read(key))


def places(site, value):
    """Where this value can be read."""
    return [line[:200] for line in dump(site).splitlines() if value.lower() in line]
