"""Children that take their time to exit, as those do that flush their error reports."""

import sys
import time

from celery import signals


@signals.worker_process_shutdown.connect
def linger(**_):
    print("A child is leaving.", file=sys.__stdout__, flush=True)
    time.sleep(2)
