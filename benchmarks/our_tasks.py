from typing import Any

from celery import shared_task, signals

from benchmarks import bodies
from celery_retrykit import RetryTask

GUARDS = {"breaker": True, "budget": True, "concurrency": {"limit": 100}, "idempotency": True}
GUARDS["rate"] = {"limit": "100000/s", "burst": 1000}


def work(self: Any, failures: int) -> None:
    bodies.fail_then_succeed(self.request.retries, failures)


def define(name: str, body: Any, bind: bool = False, **policy: Any) -> None:
    shared_task(name=name, base=RetryTask, bind=bind, policy=policy)(body)


define("work", work, True, max_attempts=None, backoff="10ms")
define("work.at_once", work, True, max_attempts=None, backoff=0)
for guard, options in GUARDS.items():
    define(f"work.{guard}", work, True, **{guard: options})
define("work.all", work, True, **GUARDS)
define("work.once", work, True, idempotency={"key": "failures"})
define("wait", bodies.fail_and_count, backoff=3000)
define("give_up", bodies.fail, max_attempts=1)
define("put_off", bodies.fail, backoff=3000)
define("total", bodies.count_results)
define("fresh", bodies.note_start)
define("call", bodies.call_partner, max_attempts=4, backoff=1, breaker={"key": "partner", "open_for": "2s"})
for quota in (1, 20, 500):
    define(f"quota.{quota}", bodies.call_within_quota, rate={"limit": f"{quota}/s", "key": "partner"})
define("quota.100000", bodies.call_within_quota)
define("occupy", bodies.occupy, concurrency={"limit": 3})
signals.task_failure.connect(lambda **_: bodies.counters.incr("exhausted"), weak=False)
