"""The console in Chromium: what only a browser can show."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from celery_retrykit import force_breaker, override_policy, pause, waiting_jobs
from django_retrykit.models import FailedJob
from tests.project import tasks
from tests.support.browser import barriers, overview_of

pytestmark = pytest.mark.slow
PARTNERS = ("acme", "globex")


@pytest.fixture(scope="module")
def site(make_site):
    policies = {
        "by.settings": {
            "max_attempts": 2,
            "backoff": "50ms",
            "label": "partner",
            "rules": {"status": 429, "backoff": "1m"},
        }
    }
    with make_site(
        "redis", "postgresql", retrykit={"TASKS": policies}, include=["tests.project.guarded_tasks"]
    ) as site:
        site.worker(concurrency=2)
        for order in range(4700, 4716):
            partner = PARTNERS[order % 2]
            error = f"fail:503 Server Error: Service Unavailable for url: https://hooks.{partner}.test/v2/orders/{order}"
            more = {
                "partner": partner,
                "order_id": order,
                "email": f"customer{order}@example.test",
                "token": "s3cret",
            }
            tasks.by_settings.delay(f"{site.queue}{order}", [error], **more)
        pause("step", "acme", "2h", "Their maintenance window", "admin")
        override_policy("by.settings", {"max_hold": "1d"}, "6h", "Black Friday", "admin")
        force_breaker("broken", "open", "depot", by="admin")
        for order in range(3):
            tasks.play.delay(f"{site.queue}w{order}", ["fail", "later:1h"], order_id=order)
            site.app.send_task("broken", ("depot", f"{site.queue}h{order}", ["ok"]))
        site.until(lambda: FailedJob.objects.count() == 16 and len(list(waiting_jobs())) == 6)
        yield site


@pytest.fixture(scope="module")
def page(site):
    with overview_of(site) as page:
        yield page
        assert page.errors == []


def wait_for_a_refresh(page):
    drawn = page.locator("#rk-drawn")
    expect(drawn).not_to_have_text(drawn.inner_text())


def test_a_part_is_requeued_by_keyboard_and_back_sends_nothing(site, page):
    page.goto(page.root + "overview/")
    tab_to(page, page.get_by_role("button", name="Requeue globex"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Requeue 8 jobs?")).to_be_visible()
    page.get_by_role("button", name="Yes, requeue").dblclick()
    expect(page.get_by_text("of the first 5 jobs keep failing")).to_be_visible(timeout=20_000)
    page.go_back()
    expect(page.get_by_text("a requeue that admin started")).to_be_visible()
    page.get_by_role("link", name="No, take me back").click()
    assert (page.url, len(site.runtime.batches.latest(9))) == (page.root + "overview/", 1)


def test_a_refresh_keeps_focus_typing_choices_and_scroll(site, page):
    page.set_viewport_size({"width": 390, "height": 500})
    page.goto(page.root + "waiting/")
    page.select_option("[name=state]", "held")
    page.fill("[name=q]", "half a thou")
    row = page.locator("#rk-list tbody tr").last
    key = row.get_attribute("data-key")
    row.get_by_role("checkbox").check()
    row.get_by_role("button", name="Run now").focus()
    tasks.play.delay(f"{site.queue}new", ["later:10m"])
    expect(page.locator("#rk-list tbody tr")).to_have_count(7)
    scrolled = page.evaluate("scrollY")
    wait_for_a_refresh(page)
    row = page.locator(f'tr[data-key="{key}"]')
    expect(row.get_by_role("button", name="Run now")).to_be_focused()
    expect(row.get_by_role("checkbox")).to_be_checked()
    assert (page.input_value("[name=q]"), page.input_value("[name=state]")) == ("half a thou", "held")
    assert page.evaluate("scrollY") == scrolled > 0


def tab_to(page, wanted):
    element = wanted.element_handle()  # a search by role reads the whole page, so it is done once
    for _ in range(120):
        page.keyboard.press("Tab")
        if element.evaluate("element => element === document.activeElement"):
            return
    pytest.fail("The keyboard does not reach it.")


#: Each page's address, and its main button.
PAGES = {
    "overview": ("overview/", "Requeue all"),
    "incidents": ("incidents/", "Requeue all"),
    "jobs": ("jobs/", "Search"),
    "queues": ("queues/", None),
    "workers": ("workers/", None),
    "search": ("?q=order", None),
    "failed": ("?status__exact=failed", None),
    "failed-job": ("{job}/change/", "Requeue"),
    "edit": ("{job}/edit/", "Save and requeue"),
    "confirm": ("confirm/?action=requeue&select_across=1&_selected_action={job}", "Yes, requeue"),
    "batches": ("batches/", None),
    "batch": ("batches/{batch}/", "Cancel the rest"),
    "waiting": ("waiting/", "Run now"),
    "cancel": ("waiting/?confirm=cancel", "Yes, cancel them"),
    "waiting-job": ("waiting/job/{parked}/", "Run now"),
    "breakers": ("breakers/", "Close"),
    "policies": ("policies/", None),
    "pauses": ("pauses/", "Pause"),
    "override": ("policies/override/?name=by.settings", "Clear the override"),
    "trends": ("trends/", None),
    "activity": ("activity/", None),
    "erase": ("erase/", "Dry run"),
}


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize("width", [1280, 390])
def test_a_page_fits_and_its_button_is_reached_by_keyboard(site, page, width, name):
    """With RETRYKIT_SCREENSHOTS set to a folder, it leaves a picture of each there, in light and dark."""
    job, parked = FailedJob.objects.filter(status="failed").first(), next(waiting_jobs("play"))
    (batch,) = site.runtime.batches.latest(1) or [FailedJob.objects.all().requeue(1).batch]
    address, button = PAGES[name]
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(page.root + address.format(job=job.pk, parked=parked.key, batch=batch.id))
    for scheme in ("light", "dark") if (folder := os.environ.get("RETRYKIT_SCREENSHOTS")) else ():
        page.emulate_media(color_scheme=scheme)
        page.screenshot(
            path=Path(folder) / f"{width}-{scheme}-{name}.png", animations="disabled", full_page=True
        )
    wider = page.evaluate(
        """[...document.querySelectorAll('#content :is(td, th, a, button, input, pre, p):not([type=hidden])')]
        .filter(e => e.getBoundingClientRect().right > innerWidth + 1).map(e => e.outerHTML.slice(0, 80))"""
    )
    page.emulate_media(color_scheme="dark" if width > 1000 else "light")  # `look_at` has the other two
    assert (wider, barriers(page)) == ([], [])
    if button:
        tab_to(page, page.get_by_role("button", name=button, exact=True).first)


def test_a_page_says_when_it_cannot_refresh(site, page):
    page.goto(page.root + "waiting/")
    cookies = page.context.cookies()
    page.context.clear_cookies()
    expect(page.locator("#rk-stale")).to_contain_text("you are signed out")
    page.context.add_cookies(cookies)
    expect(page.locator("#rk-stale")).to_be_hidden(timeout=20_000)
