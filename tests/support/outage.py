"""An outage that needs no click: longer than the policy lasts, and then the partner takes 20 requests a second."""

import time
from decimal import Decimal

from django_retrykit.models import FailedJob
from tests.support import incident

POLICY = {
    "max_attempts": 2,
    "backoff": "200ms",
    "retry_on_status": [429, "5xx"],
    "auto_requeue": {"rate": 17},
}


def send(site, partners, orders):
    for order in orders:
        site.app.send_task("webhook", (partners.url, order, Decimal("19.90"), "EUR", incident.TOKEN))


def count(**filters):
    return FailedJob.objects.filter(**filters).count()


def play(site, partners, size):
    """With no traffic after the jobs have given up. Returns when the partner came back."""
    partners.down.add("globex")
    send(site, partners, range(size))
    site.until(lambda: count() == size or time.sleep(size / 1000), 30 + size / 5)
    site.until(lambda: count(status="failed", generation=1) and incident.alerts(site))  # a probe has failed
    partners.down.clear()
    partners.log.clear()
    returned = time.time()
    site.until(lambda: count(status="resolved") == size or time.sleep(size / 1000), 90 + size / 5)
    site.until(lambda: ("503", "cleared") in incident.alerts(site))
    return returned
