"""A change to the texts that may quote a job but are kept apart from it: to erase them, or encrypt them anew."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scrub:
    #: For the text of an error, and for a title that may have a part, a key or a task id in it.
    error: Callable[[str], str] = str
    title: Callable[[str], str] = str
    #: For what a person wrote, such as the reason for a pause.
    remark: Callable[[str], str] = str
    #: The causes whose samples are to go.
    fingerprints: frozenset[str] = frozenset()
    #: Given its task id and its keyword arguments: whether the result of one of Django's tasks is to go.
    drops: Callable[[str, Mapping[str, Any]], bool] = lambda task_id, kwargs: False
    #: Store every text again, changed or not.
    is_for_all: bool = False
    is_dry: bool = False
