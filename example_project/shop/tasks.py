from decimal import Decimal
from typing import Any

import requests
from celery import shared_task
from django.conf import settings

from celery_retrykit import Fixed, RetryPolicy, RetryTask, Snooze, current_context, durable, retry


class CardDeclined(Exception):
    pass


def call(partner: str, path: str, **options: Any) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{settings.PARTNER_URL}/{partner}/{path}", timeout=5, **options)


@shared_task(base=RetryTask, policy="webhooks")
def deliver_webhook(partner: str, order_id: int, amount: Decimal, currency: str, api_token: str) -> None:
    query = {"amount": amount, "currency": currency, "token": api_token}
    call(partner, f"orders/{order_id}", params=query).raise_for_status()


@shared_task(base=RetryTask)  # its policy comes from TASKS in settings
def reserve_stock(partner: str, order_id: int) -> None:
    call(partner, f"stock/{order_id}").raise_for_status()


@shared_task(base=RetryTask)
def send_invoice(partner: str, order_id: int) -> None:
    call(partner, f"invoices/{order_id}").raise_for_status()


def invoice_instead(error: Exception, order_id: int, amount: Decimal) -> str:
    return f"order {order_id} is to be paid by invoice"


def note_failure(error: Exception, order_id: int, amount: Decimal) -> None:
    current_context().state["last_refusal"] = str(error)


@shared_task(base=RetryTask, policy="payments", on_error=note_failure, recover=invoice_instead)
def charge(order_id: int, amount: Decimal) -> str:
    if amount > 500:
        raise CardDeclined(f"{amount} is over the card's limit")
    call("bank", f"charges/{order_id}").raise_for_status()
    return "paid"


LABELS = RetryPolicy(
    max_attempts=6, backoff=Fixed("20s"), retry_on_result=lambda label: label is None, max_hold="1d"
)


@shared_task(base=RetryTask, policy=LABELS)
def fetch_label(order_id: int) -> str | None:
    response = call("carrier", f"labels/{order_id}")
    if response.status_code == 423:  # the depot is closed, which is no failure
        raise Snooze("2h")
    response.raise_for_status()
    return response.text or None


@retry({"retry_on": ["requests.RequestException"]})
def quote_shipping(order_id: int) -> int:
    """The customer is waiting, so this retries in place."""
    response = call("acme", f"quotes/{order_id}")
    response.raise_for_status()
    return response.status_code


@durable(policy="webhooks")
def tell_accounting(order_id: int) -> None:
    """Runs in the request; if it fails, a worker takes over."""
    call("acme", f"ledger/{order_id}").raise_for_status()
