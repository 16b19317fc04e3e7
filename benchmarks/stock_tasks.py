from typing import Any

from celery import shared_task, signals

from benchmarks import bodies

RETRYING: dict[str, Any] = {"autoretry_for": (OSError,), "acks_late": True}


def work(self: Any, failures: int) -> None:
    bodies.fail_then_succeed(self.request.retries, failures)


for name, wait in (("work", 0.01), ("work.at_once", 0)):
    shared_task(name=name, bind=True, max_retries=None, default_retry_delay=wait, **RETRYING)(work)
shared_task(name="wait", default_retry_delay=3000, **RETRYING)(bodies.fail_and_count)
shared_task(name="total", acks_late=True)(bodies.count_results)
shared_task(name="fresh")(bodies.note_start)
shared_task(name="call", max_retries=3, default_retry_delay=1, **RETRYING)(bodies.call_partner)
shared_task(name="occupy")(bodies.occupy)
signals.task_failure.connect(lambda **_: bodies.counters.incr("exhausted"), weak=False)
