"""A worker that imports this receives jobs, and keeps them without running them."""

from celery.worker.worker import WorkController

WorkController._process_task = WorkController._process_task_sem = lambda self, request: None
