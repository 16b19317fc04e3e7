"""Tasks that put a customer's address everywhere they can."""

from celery import shared_task

from celery_retrykit import RetryLater, RetryTask, current_context
from tests.support import ledger

POLICY = {"max_attempts": 2, "backoff": "50ms", "label": "email"}


def body(self, key, email, later=None):
    state = current_context().state
    ledger.write(key, state=dict(state), attempt=current_context().attempt, headers=self.request.headers)
    state["seen"] = email
    if ledger.read(f"{key}.open"):
        return email
    if later:
        raise RetryLater(later)
    raise OSError(f"No mailbox for {email}")


mail = shared_task(name="mail", base=RetryTask, bind=True, policy=POLICY)(body)
guarded_mail = shared_task(name="guarded_mail", base=RetryTask, bind=True, policy=POLICY)(body)


@shared_task(name="quoting", base=RetryTask, policy={"max_attempts": 2, "backoff": "50ms"})
def quoting_task(body, error_in_hex):
    """Its error has text that its arguments do not show."""
    raise OSError(bytes.fromhex(error_in_hex).decode())


@shared_task(name="bill", base=RetryTask, policy=POLICY)
def bill(customer_id, email):
    raise OSError(f"No card for {email}")


@shared_task(name="ship", base=RetryTask, policy=POLICY | {"label": "partner"})
def ship(order_id, customer_id, partner):
    raise OSError("The carrier is down")


@shared_task(name="sync", base=RetryTask, policy={"max_attempts": 1})
def sync(partner_id):
    raise OSError(f"Partner {partner_id} is down")
