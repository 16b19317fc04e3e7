"""Tasks on the base classes of other packages, as their manuals show them."""

from celery import shared_task
from celery_batches import Batches
from celery_once import QueueOnce
from celery_singleton import Singleton

from tests.project.plain_tasks import RETRYING, declare
from tests.support import ledger

singleton = declare("package.singleton", base=Singleton)
retrying_singleton = declare("package.retrying_singleton", base=Singleton, **RETRYING)
once = declare("package.once", base=QueueOnce, once={"graceful": True}, **RETRYING)


@shared_task(name="package.batches", base=Batches, flush_every=3, flush_interval=1)
def batches(requests):
    ledger.write(requests[0].args[0], size=len(requests))
