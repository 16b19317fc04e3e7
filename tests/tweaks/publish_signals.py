"""Notes, at each publish signal, whether the message is anywhere yet."""

from celery import signals

from celery_retrykit.runtime import get_runtime
from tests.support import ledger


def note(signal, headers, routing_key, **_):
    runtime = get_runtime()
    kept = runtime.redis.llen(routing_key) + runtime.parking[0].count()
    ledger.write(f"{headers['id']}.published", signal=signal.name, kept=kept)


signals.before_task_publish.connect(note)
signals.after_task_publish.connect(note)
