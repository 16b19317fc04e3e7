"""What happens to the shop during the demo."""

import secrets
import time
from collections.abc import Callable
from decimal import Decimal

import redis
from django.conf import settings
from partners import Partners
from shop import tasks, views

from celery_retrykit import breakers, pause, resume, waiting_jobs
from django_retrykit.models import FailedJob, TrackedJob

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


def wipe(partners: Partners, has_own_redis: bool) -> None:
    print("\n4. Redis loses all its data, with 30 paused reservations in it.")
    if not has_own_redis:
        print("  This step is skipped, since the Redis at your REDIS_URL is not the demo's to wipe.")
        return
    name, orders = tasks.reserve_stock.name, range(200, 230)

    def waiting() -> int:
        return sum(job.task_name == name for job in waiting_jobs())

    pause(name)
    time.sleep(2)  # until the worker knows of the pause
    for order in orders:
        tasks.reserve_stock.delay("warehouse", order)
    records = TrackedJob.objects.filter(task_name=name)
    wait_until(
        lambda: records.filter(state="succeeded").count() + records.filter(state="held").count() >= 130
    )
    before = waiting()
    redis.Redis.from_url(settings.CELERY_BROKER_URL).flushall()
    print(f"  Redis is empty. Reservations that wait: {waiting()} of {before}.")
    wait_until(lambda: waiting() >= before)
    print(f"  All {before} are back, from their records in the database. The pause ends.")
    resume(name)
    paths = {f"/warehouse/stock/{order}" for order in orders}
    wait_until(lambda: paths <= {path for _, path, status in list(partners.log) if status == 200})
    print("  All 30 reservations are made.")


def resuming(partners: Partners) -> None:
    print(
        "\n5. A checkout fails after its charge, an import fails in the middle, and updates must keep their order."
    )

    def answered(start: str) -> list[str]:
        paths = (path for _, path, status in list(partners.log) if status == 200 and path.startswith(start))
        return [path.rpartition("/")[2] for path in paths]

    partners.down.add("mailer")
    partners.fail_once.add("/supplier/prices/150")
    checkout = tasks.check_out.delay(77)
    tasks.import_prices.delay(300)
    for update in (11, 15, 16, 20):  # the first and the third fail once
        tasks.report_status.delay(7, update)
    wait_until(FailedJob.objects.filter(task_id=checkout.id).exists)
    partners.down.remove("mailer")
    FailedJob.objects.filter(task_id=checkout.id).requeue(by="the demo")
    wait_until(
        lambda: answered("/mailer") and "299" in answered("/supplier") and "20" in answered("/acme/customers")
    )
    print(f"  The checkout was requeued, and resumed. Charges of the card: {len(answered('/bank/cards'))}.")
    print(f"  The import went on where it had failed. Prices fetched: {len(answered('/supplier'))} of 300.")
    print(f"  The updates arrived as {', '.join(answered('/acme/customers'))}.")


def stuck_order(partners: Partners) -> None:
    print("\n6. Order 4711 goes out in three parcels, but two carriers are down. Its workflow stops.")
    partners.down |= {"airmail", "freight"}
    tasks.fulfil(4711, ["post", "airmail", "freight"])
    wait_until(lambda: FailedJob.objects.filter(task_name=tasks.ship.name).count() >= 2)
    partners.down -= {"airmail", "freight"}
    print("  The carriers are back. The customer has not been told yet.")


def incident(partners: Partners, size: int) -> None:
    print(
        f"\n7. The partner is down again. {size:,} webhooks, which have no auto_requeue, run out of attempts."
    )
    before = FailedJob.objects.count()
    partners.down.add("globex")
    for order in range(1000, 1000 + size):
        tasks.deliver_webhook.delay("globex", order, PRICE, "EURO" if order == 1007 else "EUR", TOKEN)
    wait_until(lambda: FailedJob.objects.count() >= before + size)
    partners.down.remove("globex")
    print("  The partner is back, and takes 20 requests a second.")
    print("\nYour turn: on the overview, click Requeue. One webhook has a bad currency; edit and requeue it.")
    print("Then search for 4711, open a failed parcel, and requeue the workflow's failed jobs.")
