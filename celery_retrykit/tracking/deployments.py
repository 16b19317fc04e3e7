"""Finding other deployments on the same Redis keys.

Each leaves a token both in Redis and in its own database. One that is in Redis alone is from another database.
"""

import json
import time
from uuid import uuid4

from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Facts, OwnDeployment

_EVERY, _LASTS = 180.0, 600.0
_FORMAT = 1


def sign_in(runtime: Runtime) -> float:
    """The leader's duty."""
    if runtime.redis:
        token, key = uuid4().hex, f"{runtime.prefix}:deployments:{_FORMAT}"
        if runtime.database:
            Facts(runtime.database.facts).note(OwnDeployment(token))
        entry = json.dumps([token if runtime.database else "", runtime.scope.environment])
        pipeline = runtime.redis.pipeline().zadd(key, {entry: time.time()})
        pipeline.zremrangebyscore(key, 0, time.time() - _LASTS).expire(key, int(_LASTS)).execute()
    return _EVERY


def others(runtime: Runtime) -> set[str]:
    """The environments of those that have been seen lately. "" is one with no name."""
    if not runtime.redis:
        return set()
    entries = runtime.redis.zrangebyscore(
        f"{runtime.prefix}:deployments:{_FORMAT}", time.time() - _LASTS, "+inf"
    )
    seen = [json.loads(entry) for entry in entries]
    facts = Facts(runtime.database.facts if runtime.database else None)
    own = facts.known(OwnDeployment(token) for token, _ in seen)
    return {
        name
        for token, name in seen
        if runtime.scope.is_foreign(name) or (token and runtime.database and OwnDeployment(token) not in own)
    }
