"""A worker that imports this looks at the markers, and renews its lead, several times as often as usual."""

from celery_retrykit.background import duties
from celery_retrykit.tracking import server_watch

server_watch.LOOK_EVERY = duties.RENEW_EVERY = 0.3
