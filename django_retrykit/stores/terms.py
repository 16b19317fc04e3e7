"""What the two tables of terms share."""

from collections.abc import Iterator
from typing import Any

_PAGE = 2000


def sweep(terms: Any, jobs: Any, field: str) -> Iterator[int]:
    """Delete the terms that lead to no job, which an earlier release leaves behind. `field` is what they lead to."""
    last = -1
    while page := list(terms.filter(job__gt=last).order_by("job").values_list("job", flat=True)[:_PAGE]):
        last, owners = page[-1], set(page)
        gone = owners - set(jobs.filter(**{f"{field}__in": owners}).order_by().values_list(field, flat=True))
        yield terms.filter(job__in=gone).delete()[0]
