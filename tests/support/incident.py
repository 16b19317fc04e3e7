"""The incident that the console is for: webhooks exhausted by an outage, and one by a bad currency."""

import re
import time
from decimal import Decimal

from playwright.sync_api import expect

from django_retrykit.models import FailedJob
from tests.support import ledger
from tests.support.browser import overview_of

INCLUDE = ["tests.project.webhook_task", "tests.project.alert_receivers"]
TOKEN = "tok-5f3a9c"


def stage(site, partners, size, bad=1):
    partners.down.add("globex")
    for order in range(size):
        site.app.send_task(
            "webhook", (partners.url, order, Decimal("19.90"), "EURO" if order < bad else "EUR", TOKEN)
        )
    site.until(lambda: len(site.rows()) == size or time.sleep(size / 1000), 30 + size / 5)
    partners.log.clear()


def alerts(site):
    return sorted(
        (re.search(r"\d{3}", entry["message"])[0], entry["news"])
        for entry in ledger.read(f"{site.queue}.alerts")
    )


def handle_in_the_browser(site, partners, size):
    """Stage it, deliver everything from the overview, and return what the partner saw of the paced requeue."""
    site.worker(concurrency=4, loglevel="INFO" if size < 500 else "ERROR")
    stage(site, partners, size)
    site.until(lambda: alerts(site) == [("422", "opened"), ("503", "opened")])
    partners.down.clear()
    with overview_of(site) as page:
        overview = page.url
        expect(page.locator(".rk-count")).to_have_text([f"{size - 1:,}", "1"])
        assert TOKEN not in page.content()
        page.get_by_role("button", name="Requeue").first.click()
        expect(page.get_by_text("nothing is wrong with the arguments")).to_be_visible()
        page.get_by_role("button", name="Yes, requeue").click()
        # No reload: the page has to follow the batch by itself.
        expect(page.locator(".rk-tile").first).to_have_text(
            f"{size - 1:,} succeeded", timeout=60_000 + size * 200
        )
        seen = list(partners.log)

        page.goto(overview)
        page.get_by_role("link", name="HTTPError in webhook").click()
        page.get_by_role("link", name="Edit and requeue").click()
        text = page.input_value("#rk-arguments")
        assert TOKEN not in page.content()
        page.fill("#rk-arguments", text.replace("EURO", "EUR"))
        page.get_by_role("button", name="Save and requeue").click()
        expect(page.get_by_text("Arguments edited by admin")).to_be_visible()
        assert page.errors == []
        assert {address.split("/")[2] for address in page.fetched} == {overview.split("/")[2]}
    site.until(lambda: FailedJob.objects.filter(status="resolved", generation=1).count() == size)
    site.until(lambda: len(alerts(site)) >= 4)
    assert alerts(site) == [("422", "cleared"), ("422", "opened"), ("503", "cleared"), ("503", "opened")]
    assert len({path for _, path, status in partners.log if status == 200}) == size
    return seen


def busiest_second(times):
    times = sorted(times)
    return max(
        sum(start <= at < start + 1 for at in times[index : index + 1000])
        for index, start in enumerate(times)
    )
