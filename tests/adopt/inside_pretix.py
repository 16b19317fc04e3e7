"""Runs in pretix's environment: `setup URL` makes a shop with a webhook, and `order CODE` places an order."""

import sys
from datetime import timedelta

import django

django.setup()

from django.apps import apps  # noqa: E402
from django.test import Client  # noqa: E402
from django.utils.timezone import now  # noqa: E402
from django_scopes import scopes_disabled  # noqa: E402


def model(name):
    return apps.get_model("pretixbase", name).objects


def setup(webhook_url):
    organizer = model("Organizer").create(name="Fair", slug="fair")
    event = organizer.events.create(name="Fair", slug="fair", date_from=now() + timedelta(days=30), live=True)
    event.items.create(name="Ticket", default_price=0)
    event.quotas.create(name="All", size=None).items.set(event.items.all())
    team = organizer.teams.create(name="Shop", all_events=True, all_event_permissions=True)
    team.tokens.create(name="Shop")
    webhook = organizer.webhooks.create(target_url=webhook_url, all_events=True)
    webhook.listeners.create(action_type="pretix.event.order.placed")


def order(code):
    """Through pretix's own API, so that its middleware and its transactions take part."""
    details = {"code": code, "email": f"{code.lower()}@example.test", "locale": "en", "send_email": True}
    response = Client(SERVER_NAME="localhost").post(
        "/api/v1/organizers/fair/events/fair/orders/",
        details | {"payment_provider": "free", "positions": [{"item": model("Item").get().pk}]},
        content_type="application/json",
        headers={"Authorization": f"Token {model('TeamAPIToken').get().token}"},
    )
    assert response.status_code == 201, response.content


with scopes_disabled():
    {"setup": setup, "order": order}[sys.argv[1]](sys.argv[2])
