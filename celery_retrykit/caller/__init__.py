"""The wrappers on Celery's ways to send a job, which lead to sending/submit.py. Start at `sends`."""
