"""A class for each broker. No other module asks which transport an app has."""

from celery import Celery

from celery_retrykit.messages.brokers.base import Broker, bounded_options
from celery_retrykit.messages.brokers.rabbitmq import RabbitMQ
from celery_retrykit.messages.brokers.redis import Redis
from celery_retrykit.messages.brokers.sqs import SQS

_BY_TRANSPORT: dict[str, type[Broker]] = {"redis": Redis, "amqp": RabbitMQ, "sqs": SQS}


def broker_of(app: Celery) -> Broker:
    # A channel on RabbitMQ has either confirms or transactions.
    connection = app.connection_for_write(transport_options=bounded_options(app) | {"confirm_publish": False})
    connection.transport_options["max_retries"] = max(len(connection.alt) - 1, 0)  # try each node once
    return _BY_TRANSPORT.get(connection.transport.driver_type, Broker)(app, connection)
