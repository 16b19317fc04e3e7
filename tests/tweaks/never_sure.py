"""A worker that is never sure that RabbitMQ has an acknowledgement, as it is not for some seconds after each."""

from celery_retrykit.worker.requests import own_marks

own_marks._SURE_AFTER = 3600.0
