"""Whose data a process writes, and how it keeps that private."""

from dataclasses import dataclass, field

from celery_retrykit.capture import digest
from celery_retrykit.stores.sealing import Keyring

#: Starts the lane of the jobs that a pause holds.
PAUSED_LANES = "fff"


@dataclass(frozen=True)
class Scope:
    keyring: Keyring = field(default_factory=Keyring)
    #: Empty if it has no name.
    environment: str = ""

    def is_foreign(self, environment: str | None) -> bool:
        """What was stored without a name belongs to all."""
        return bool(environment) and environment != self.environment

    @property
    def suffix(self) -> str:
        """Keeps a name apart from the same name in other environments."""
        return f":{digest(self.environment)[:8]}" if self.environment else ""

    def lane(self, lane: str) -> str:
        """A queue's lane here, so that no job waits in it behind those of another environment."""
        return (
            digest(lane, self.environment)[:8]
            if self.environment and lane and not lane.startswith(PAUSED_LANES)
            else lane
        )


#: With no keys and no name.
PLAIN = Scope()
