"""Some of plain_tasks.py, for a worker in which retrykit does nothing."""

from celery import shared_task

from tests.support import ledger


def note(key, script):
    ledger.write(key)
    return "stock"


for _name in ("shop.mail", "shop.late", "shop.slowly"):
    shared_task(name=_name)(note)
