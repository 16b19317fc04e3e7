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
