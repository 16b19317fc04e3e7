"""A worker that imports this reports, and looks for lost jobs, several times as often as usual."""

from celery_retrykit.jobs import untracked
from celery_retrykit.messages.brokers.sqs import SQS
from celery_retrykit.tracking import detector, missing_from_queues, reports, server_watch

detector.LOOK_EVERY = server_watch.LOOK_EVERY = reports.REPORT_EVERY = 0.3
detector.RESOLVE_EVERY = SQS.length_lags = untracked.NOTE_EVERY = 1.0
missing_from_queues._SETTLES_IN, missing_from_queues._ORDER_MARGIN = 0.3, 1.0
