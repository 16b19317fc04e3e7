"""A worker that imports this goes on following a leader that a busy machine delays, and reads only on a notice."""

from celery_retrykit.background import duties
from celery_retrykit.outages import threads
from celery_retrykit.stores import notices

notices.SILENT_AFTER = duties.READ_WITH_NO_NOTICE = 3600.0
threads._WAIT_FOR_THE_ONLY_ONE = 1.5
