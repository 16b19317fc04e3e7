"""The Celery app of the tests: `celery -A tests.project.app`."""

import json
import os
import sys
import time
from importlib import import_module

from celery import Celery, signals
from celery.concurrency.asynpool import AsynPool
from kombu import Exchange, Queue, binding
from kombu.common import Broadcast

SITE = json.loads(os.environ.get("RETRYKIT_TEST_SITE", "{}"))


READY = "The worker is ready."


def queue_of(name, exchange, type="topic", key="", keys=(), broadcast=False, arguments=None):
    if broadcast:
        return Broadcast(exchange, queue=name, unique=True, alias=name)
    if keys:
        return Queue(name, bindings=[binding(Exchange(exchange, type), routing_key=key) for key in keys])
    return Queue(name, Exchange(exchange, type), key, queue_arguments=arguments)


def build(site):
    modules = [*site.get("tasks", ["tests.project.tasks"]), *site.get("include", ())]
    app = Celery("tests", task_cls=site.get("task_cls"), include=modules if SITE else ["tests.project.tasks"])
    app.conf.update(
        broker_url=site.get("broker", "memory://"),
        result_backend=site.get("backend"),
        accept_content=["json", "pickle"],
        task_default_queue=site.get("queue", "celery"),
        timezone="Europe/Berlin",
        worker_lost_wait=0.2,
        broker_connection_retry_on_startup=True,
    )
    app.conf.update(site.get("conf", {}))
    if "queues" in site:
        app.conf.task_queues = [Queue(site["queue"]), *(queue_of(**queue) for queue in site["queues"])]
    if site.get("is_quorum"):  # Celery's delayed delivery wants a topic exchange
        app.conf.update(task_default_exchange_type="topic", task_default_queue_type="quorum")
        app.conf.task_queues[0] = queue_of(site["queue"], site["queue"], key=site["queue"])
        for queue in app.conf.task_queues:
            queue.queue_arguments = {"x-queue-type": "quorum"}
    if not site.get("database"):
        app.conf.retrykit = site.get("retrykit", {})
    return app


if SITE:
    app = build(SITE)
    app.set_default()  # for the threads of a web server, whichever of its checks came first
    signals.worker_ready.connect(lambda **_: print(READY, file=sys.__stdout__), weak=False)

if SITE.get("quick_pool"):
    # Celery takes up to 5 s to report a dead child, which a test of three crashes would spend three times.
    AsynPool.timers = property(lambda pool: {pool.maintain_pool: 0.25})

if "dead_after" in SITE:
    heartbeat = import_module("celery_retrykit.tracking.heartbeat")
    heartbeat.EVERY, heartbeat.DEAD_AFTER = SITE["dead_after"] / 5, SITE["dead_after"]

if "clock" in SITE:  # so many seconds ahead
    import_module("time_machine").travel(time.time() + SITE["clock"]).start()
