"""What the tracked jobs tell of one queue. Each query follows the index by state, queue and time, and stops early."""

from django.db.models import Count, Q, QuerySet

from celery_retrykit.stores.tracked import ENDED, Flow, State, version_of
from django_retrykit.models import TrackedJob

MOST_COUNTED = 2000
#: The records of the last moments may not have been written yet.
_LAG = 1.0
_OUT = (State.RUNNING, *ENDED)


def flow_of(jobs: QuerySet[TrackedJob], now: float) -> Flow:
    """If too many jobs have moved in the last minute to count them, it is estimated from a shorter time."""
    flow = Flow(0, 0)
    for seconds, end in ((60, now), (6, now - _LAG), (0.6, now - _LAG)):
        start = end - seconds
        moved = jobs.filter(state__in=(State.QUEUED, State.RECEIVED, *_OUT), since__range=(start, end))
        # A message's sequence number is the time at which it was made, in microseconds.
        is_new = Q(version__gte=version_of(int((now - 60) * 1e6), State.QUEUED))
        counts = moved.values("state", "version")[:MOST_COUNTED].aggregate(
            all=Count("state"),
            new=Count("state", filter=is_new),
            out=Count("state", filter=Q(state__in=_OUT)),
        )
        scale = 60 / seconds
        flow = Flow(
            max(flow.jobs_in, round(counts["new"] * scale)), max(flow.jobs_out, round(counts["out"] * scale))
        )
        if counts["all"] < MOST_COUNTED:
            break
    return flow
