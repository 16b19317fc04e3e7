import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage

from benchmarks import bodies

broker = RedisBroker(client=bodies.counters)
broker.add_middleware(CurrentMessage())
dramatiq.set_broker(broker)


@dramatiq.actor(max_retries=1000, min_backoff=10, max_backoff=10)
def work(failures: int) -> None:
    bodies.fail_then_succeed(CurrentMessage.get_current_message().options.get("retries", 0), failures)
