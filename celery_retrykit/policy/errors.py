"""The one error that a bad policy or setting raises."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 100
brief = _repr.repr


class PolicyError(ValueError):
    """A policy or a setting is wrong. The message says where, and how to mend it."""

    def __init__(self, problem: str, key: str = "", owner: str = "") -> None:
        super().__init__(": ".join(part for part in (owner, key, problem) if part))
        self.problem = problem
        self.key = key
        self.owner = owner

    def under(self, key: str) -> "PolicyError":
        """The same error, as seen from the mapping that holds this one under `key`."""
        return PolicyError(self.problem, ".".join(part for part in (key, self.key) if part), self.owner)


@contextmanager
def blame(owner: str = "", key: str = "") -> Iterator[None]:
    """Add a location to any PolicyError that does not have an owner yet."""
    try:
        yield
    except PolicyError as error:
        if error.owner:
            raise
        raise PolicyError(error.problem, error.under(key).key, owner) from None


#: In characters. The fields of a policy fit, and the tasks of a large project do not.
_LONGEST_LIST = 600


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling, or with the choices when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word)[:100].lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    names = sorted(by_lower_case.values())
    if len(listed := ", ".join(names)) > _LONGEST_LIST:
        listed = f"{', '.join(names[:3])} and {len(names) - 3:,} more"
    return f"Choose from: {listed}."
