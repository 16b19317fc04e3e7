import sys
from decimal import Decimal
from typing import Any

import requests
from celery import group, shared_task
from django.conf import settings

from celery_retrykit import Fixed, RetryPolicy, RetryTask, Snooze, current_context, durable, retry


class CardDeclined(Exception):
    pass


def call(partner: str, path: str, **options: Any) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{settings.PARTNER_URL}/{partner}/{path}", timeout=5, **options)


@shared_task(base=RetryTask, policy={"extends": "webhooks", "label": "partner"})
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


@shared_task(base=RetryTask)
def pack(order_id: int) -> None:
    call("warehouse", f"parcels/{order_id}").raise_for_status()


@shared_task(base=RetryTask, policy={"max_attempts": 2, "backoff": "1s"}, ignore_result=False)
def ship(partner: str, order_id: int) -> str:
    call(partner, f"shipments/{order_id}").raise_for_status()
    return f"{partner}-{order_id}"


@shared_task(base=RetryTask)
def tell_customer(tracking_numbers: list[str], order_id: int) -> None:
    print(
        f"  Order {order_id} is on its way: {', '.join(tracking_numbers)}.", file=sys.__stdout__, flush=True
    )


def fulfil(order_id: int, carriers: list[str]) -> None:
    """A workflow. Its last step waits for a parcel from each carrier."""
    parcels = group([ship.si(carrier, order_id) for carrier in carriers])
    (
        reserve_stock.si("warehouse", order_id) | pack.si(order_id) | parcels | tell_customer.s(order_id)
    ).delay()


def answer_of(partner: str, path: str, **options: Any) -> int:
    response = call(partner, path, **options)
    response.raise_for_status()
    return response.status_code


@shared_task(base=RetryTask, policy="webhooks")
def check_out(order_id: int) -> None:
    """Whatever fails or is killed after the charge, the card is not charged again."""
    context = current_context()

    def charge_card() -> int:
        return answer_of("bank", f"cards/{order_id}", headers={"Idempotency-Key": context.step_key})

    context.step("charge", charge_card, once=True)
    context.step("mail", lambda: answer_of("mailer", f"receipts/{order_id}"))


@shared_task(base=RetryTask, policy="webhooks")
def import_prices(count: int) -> None:
    for product in current_context().each("products", range(count)):
        answer_of("supplier", f"prices/{product}")


@shared_task(base=RetryTask, policy={"extends": "webhooks", "max_attempts": 5, "ordered": "customer_id"})
def report_status(customer_id: int, update: int) -> None:
    answer_of("acme", f"customers-{customer_id}/{update}")


@retry({"retry_on": ["requests.RequestException"]})
def quote_shipping(order_id: int) -> int:
    """The customer is waiting, so this retries in place."""
    return answer_of("acme", f"quotes/{order_id}")


@durable(policy="webhooks")
def tell_accounting(order_id: int) -> None:
    """Runs in the request; if it fails, a worker takes over."""
    call("acme", f"ledger/{order_id}").raise_for_status()
