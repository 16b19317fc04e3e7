"""A worker that imports this prunes a job's record after seconds, so that a short soak passes many histories."""

from django_retrykit.stores import tracked

tracked.SHORTEST_HISTORY = 0.0
