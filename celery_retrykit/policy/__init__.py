"""What to do after a failure. Nothing here knows Celery or does I/O; clock and randomness are passed in."""
