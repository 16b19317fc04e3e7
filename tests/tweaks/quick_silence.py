"""A worker that imports this reports often, and raises alerts within seconds."""

from celery_retrykit.alerts import silence
from celery_retrykit.background import duties

duties.RENEW_EVERY = silence.LOOK_EVERY = 0.3
silence.UNREAD_AFTER, silence.MOVED_WITHIN, silence.STALLED_AFTER = 1.0, 1.0, 2.0
