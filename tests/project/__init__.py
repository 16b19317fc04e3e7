"""The project that the tests run: its Celery app, its Django settings and its tasks."""
