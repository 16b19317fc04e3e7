"""The duty that converts the waits which versions 0.1 and 0.2 stored. Their guards and pauses then wake them."""

from celery_retrykit.capture import digest
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import PAUSE_HOLDERS, Pause
from celery_retrykit.stores.controls import parse
from celery_retrykit.stores.scope import suffix_of

_LOOK_AGAIN = 60.0


def convert_older_waits(runtime: Runtime) -> float:
    def pause_holder(lane: str, environment: str) -> str:
        """Format 1 had a lane for each pause. The jobs of a pause that is gone get a holder that nobody knows."""
        own = (pause for pause in pauses if lane == "fff" + digest(pause.id, pause.environment)[:5])
        return next((pause.holder for pause in own), PAUSE_HOLDERS + lane) + suffix_of(environment)

    pauses = parse(Pause, runtime.need_controls().store.read([Pause.kind]))  # those of all environments
    if not any(store.convert_format_1(pause_holder) for store in runtime.parking):
        return _LOOK_AGAIN
    if runtime.redis_guards:
        runtime.redis_guards.recheck_soon()
    return 0.0
