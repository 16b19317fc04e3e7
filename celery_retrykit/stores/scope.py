"""Whose data a process writes, and how it keeps that private."""

from dataclasses import dataclass, field

from celery_retrykit.capture import digest
from celery_retrykit.stores.sealing import Keyring


def suffix_of(environment: str) -> str:
    return f":{digest(environment)[:8]}" if environment else ""


@dataclass(frozen=True)
class Scope:
    keyring: Keyring = field(default_factory=Keyring)
    #: Empty if it has no name.
    environment: str = ""

    def is_foreign(self, environment: str | None) -> bool:
        """Whether this is another environment. What was stored with no environment belongs to all of them."""
        return bool(environment) and environment != self.environment

    @property
    def suffix(self) -> str:
        """Keeps a name apart from the same name in other environments."""
        return suffix_of(self.environment)

    def owns_name(self, name: str) -> bool:
        """Whether a name with no colon of its own has this environment's suffix, or none."""
        return name.partition(":")[2] in ("", self.suffix[1:])

    def lane(self, lane: str) -> str:
        """A queue's lane here, so that no job waits in it behind those of another environment."""
        return digest(lane, self.environment)[:8] if self.environment and lane else lane


#: With no keys and no name.
PLAIN = Scope()
