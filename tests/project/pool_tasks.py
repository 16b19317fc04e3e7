"""A task that looks at Django's pool of connections."""

from celery import shared_task
from django.db import connection


@shared_task(name="free_connections")
def free_connections():
    return connection.pool.get_stats()["pool_available"]
