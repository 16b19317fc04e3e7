"""A worker that imports this gives up a dead connection within seconds."""

from celery_retrykit.worker import dead_connections

dead_connections.PATIENCE = 2.0
