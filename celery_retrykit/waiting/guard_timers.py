"""The duties that let the guards wake their jobs by the clock, and follow a limit that has changed."""

from typing import Any

from celery_retrykit.guards.kinds import RedisGuards
from celery_retrykit.runtime import Runtime
from celery_retrykit.waiting.dispatcher import POLL


class GuardTimers:
    """Each worker asks for a recheck as it starts and when it learns of a change, so one follows the last to know."""

    def __init__(self, runtime: Runtime, guards: RedisGuards) -> None:
        self.runtime, self.guards = runtime, guards
        self._overrides: dict[str, dict[str, Any]] | None = None

    def follow_overrides(self) -> float:
        if (
            self.runtime.is_worker
            and (overrides := self.runtime.control_cache.current().changes) != self._overrides
        ):
            self.guards.recheck_soon()
            self._overrides = overrides
        return POLL

    def tick(self) -> float:
        return self.guards.tick(POLL)
