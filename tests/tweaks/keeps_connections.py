"""A worker that imports this keeps its database connections from task to task, as with CELERY_DB_REUSE_MAX."""

from celery.fixups.django import DjangoWorkerFixup

DjangoWorkerFixup.close_database = lambda *args, **kwargs: None
