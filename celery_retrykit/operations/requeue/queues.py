"""The queue that a person names for a requeue."""

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.readiness import queues_being_read
from celery_retrykit.policy.errors import brief, suggest
from celery_retrykit.runtime import Runtime

_LONGEST = 255


def known_queues(runtime: Runtime) -> list[str]:
    """The queues that settings or tasks name. Workers may read others too."""
    app, routes = runtime.app, runtime.app.conf.task_routes
    routed = routes.values() if isinstance(routes, dict) else ()
    named = [route.get("queue") if isinstance(route, dict) else route for route in routed]
    named += [getattr(task, "queue", None) for task in app.tasks.values()]
    return sorted({*app.amqp.queues, *(name for name in named if isinstance(name, str))})


def check_queue(runtime: Runtime, queue: object) -> str | None:
    """The name without the spaces around it. None, or an empty one, leaves each job on its own queue."""
    name = getattr(queue, "name", queue)
    if name is None or (isinstance(name, str) and not (name := name.strip())):
        return None
    if not (isinstance(name, str) and name.isprintable() and len(name.encode()) <= _LONGEST):
        raise RequeueError(
            f"{brief(queue)} is not a queue's name, which is one line of up to {_LONGEST} bytes."
        )
    if not runtime.app.amqp.queues.create_missing and name not in runtime.app.amqp.queues:
        raise RequeueError(f"{brief(name)} is not in task_queues. {suggest(name, runtime.app.amqp.queues)}")
    return name


def warning_about(runtime: Runtime, queue: str | None) -> str | None:
    """Why the name may be a mistake."""
    if queue is None:
        return None
    if read := queues_being_read(runtime):
        return (
            None
            if queue in read
            else f"No worker reads the queue {brief(queue)}. {suggest(queue, sorted(read))}"
        )
    if queue in known_queues(runtime):
        return None
    return f"No setting names the queue {brief(queue)}, so see that a worker reads it."
