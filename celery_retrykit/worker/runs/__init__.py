"""The side of the process that runs a job's body: Celery's tracer, and what goes around it."""
