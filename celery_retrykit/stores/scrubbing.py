"""A change to the texts that may quote a job but are kept apart from it: to erase them, or encrypt them anew."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scrub:
    #: For the text of an error, and for a title that may have a part, a key or a task id in it.
    error: Callable[[str], str] = str
    title: Callable[[str], str] = str
    #: Given a breaker's name and its key.
    breaker_key: Callable[[str, str], str] = lambda name, key: key
    #: For what a person wrote, such as the reason for a pause.
    remark: Callable[[str], str] = str
    #: The causes whose samples are to go.
    fingerprints: frozenset[str] = frozenset()
    #: Given a task id and keyword arguments, it says whether to delete that result of one of Django's tasks.
    drops: Callable[[str, Mapping[str, Any]], bool] = lambda task_id, kwargs: False
    #: Store every text again, changed or not.
    is_for_all: bool = False
    is_dry: bool = False
    #: For each record that it has changed, or would: where that is, and what it said.
    found: list[str] = field(default_factory=list)

    def note(self, place: str, old: Sequence[str], new: Sequence[str]) -> bool:
        """Takes the texts of one record, before and after. Returns whether the record is to be written."""
        if changed := [before for before, after in zip(old, new, strict=True) if before != after]:
            self.found.append(f"{place}: {'; '.join(dict.fromkeys(changed))}")
        return not self.is_dry and (self.is_for_all or bool(changed))
