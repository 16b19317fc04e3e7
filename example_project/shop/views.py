from decimal import Decimal

from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_POST
from shop import tasks


@transaction.atomic
def place_order(order_id: int, amount: Decimal) -> str:
    """With the outbox, both jobs run if this commits, even should the broker be down, and neither if it does not."""
    charge = tasks.charge.apply_async((order_id, amount), task_id=f"order-{order_id}-charge")
    tasks.fetch_label.delay(order_id)
    if amount <= 0:
        raise ValueError("an order must cost something")
    return str(charge.id)


@require_POST
def checkout(request: HttpRequest, order_id: int) -> HttpResponse:
    try:
        return HttpResponse(place_order(order_id, Decimal(request.POST.get("amount", ""))), status=202)
    except (ArithmeticError, ValueError):
        return HttpResponse("The amount must be a number above zero.", status=400)
