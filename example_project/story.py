"""What happens to the shop during the demo."""

import secrets
import time
from collections.abc import Callable
from decimal import Decimal

from partners import Partners
from shop import tasks, views

from celery_retrykit import breakers
from django_retrykit.models import FailedJob

TOKEN = secrets.token_hex(12)
PRICE = Decimal("19.90")


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.5)


def first_orders() -> None:
    print("\n1. Five orders go to a flaky partner.")
    for order in range(5):
        arguments = ("acme", order, PRICE, "EUR", TOKEN)
        tasks.deliver_webhook.apply_async(arguments, task_id=f"order-{order}-webhook")
    views.place_order(4, Decimal("999.00"))
    tasks.quote_shipping(1)
    tasks.tell_accounting(1)
    wait_until(lambda: FailedJob.objects.filter(status="failed").count() >= 2)


def warehouse_outage(partners: Partners) -> None:
    print("\n2. The warehouse goes down with 100 reservations to make. Its breaker holds them.")
    partners.down.add("warehouse")
    for order in range(100):
        tasks.reserve_stock.delay("warehouse", order)
    wait_until(lambda: any(breaker.held >= 90 for breaker in breakers()))
    time.sleep(8)  # long enough to see a probe fail

    def calls(status: int) -> int:
        return sum(
            path.startswith("/warehouse") and answer == status for _, path, answer in list(partners.log)
        )

    print(f"  The warehouse is back. It was called {calls(503)} times while it was down.")
    partners.down.remove("warehouse")
    wait_until(lambda: calls(200) >= 100)
    print("  All 100 reservations are made, and nobody did a thing.")


def outage_with_no_click(partners: Partners, size: int) -> None:
    print(f"\n3. A partner is down for longer than the policy lasts, and {size:,} invoices give up.")
    invoices = FailedJob.objects.filter(task_name=tasks.send_invoice.name)
    partners.down.add("globex")
    for order in range(size):
        tasks.send_invoice.delay("globex", order)
    wait_until(lambda: invoices.count() >= size)
    print("  It is back, and takes 20 requests a second. Watch the overview: a probe will find out.")
    partners.down.remove("globex")
    wait_until(lambda: invoices.filter(status="resolved").count() >= size)
    refused = sum(status == 429 for _, _, status in list(partners.log))
    print(f"  All {size:,} invoices are delivered with no click. Answers of 429: {refused}.")


def incident(partners: Partners, size: int) -> None:
    print(f"\n4. The same happens to a task with no auto_requeue, and {size:,} webhooks run out of attempts.")
    before = FailedJob.objects.count()
    partners.down.add("globex")
    for order in range(1000, 1000 + size):
        tasks.deliver_webhook.delay("globex", order, PRICE, "EURO" if order == 1007 else "EUR", TOKEN)
    wait_until(lambda: FailedJob.objects.count() >= before + size)
    partners.down.remove("globex")
    print("  The partner is back, and takes 20 requests a second.")
    print("\nYour turn: on the overview, click Requeue. One webhook has a bad currency; edit and requeue it.")
