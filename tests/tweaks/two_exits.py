"""For a worker whose stopped children go on, and die, while its pool clears up after another."""

import os
import signal

import psutil
from celery import signals
from celery.concurrency.asynpool import AsynPool

from tests.support.needs import until

flush = AsynPool.process_flush_queues


def process_flush_queues(self, proc):
    for child in self._pool:
        if child._is_alive() and psutil.Process(child.pid).status() == psutil.STATUS_STOPPED:
            os.kill(child.pid, signal.SIGCONT)
            until(lambda child=child: not child._is_alive())
    flush(self, proc)


@signals.worker_ready.connect
def after_the_probes(**_):
    AsynPool.process_flush_queues = process_flush_queues
