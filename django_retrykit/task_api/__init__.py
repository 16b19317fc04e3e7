"""Django's tasks API on Celery: the backend, the Celery task that stands for each function, and their results."""
