"""Plain tasks that send a message which looks much like their own."""

from celery import shared_task
from celery.exceptions import Ignore

from tests.project.plain_tasks import mail
from tests.support import ledger


@shared_task(name="shop.front", bind=True)
def front(self, key, script):
    raise self.replace(mail.s(key, script))


@shared_task(name="shop.polite", bind=True, max_retries=5)
def polite(self, key, how):
    """After one ordinary retry it waits twice without spending one, as tasks do for a lock."""
    ledger.write(key)
    if (runs := ledger.count(key)) == 4:
        return "done"
    if runs > 1 and how == "replace":
        raise self.replace(polite.s(key, how))
    if runs > 1 and how == "signature":
        self.signature_from_request().apply_async(countdown=0.2)
        raise Ignore
    self.request.retries -= runs > 1
    raise self.retry(countdown=0.2)
