"""The admin of a site, served by Django and driven in Chromium."""

import os
import socket
from contextlib import contextmanager, suppress
from unittest.mock import patch

from axe_playwright_python.sync_playwright import Axe
from django.contrib.auth.models import User
from django.db import connections
from django.test import Client
from playwright.sync_api import expect, sync_playwright

from tests.support.needs import free_port, program
from tests.support.people import JOBS

#: In milliseconds. Other tests keep the machine busy, so a page gets as long as a worker gets to start.
_PATIENCE = 60_000
expect.set_options(timeout=_PATIENCE)

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
#: Those that need no job.
PAGES = (
    *(
        f"{name}/"
        for name in ("overview", "jobs", "waiting", "incidents", "batches", "queues", "workers", "breakers")
    ),
    *(f"{name}/" for name in ("pauses", "policies", "erase", "activity", "trends")),
    "",
)


@contextmanager
def chromium(**options):
    path = program("chromium", "chromium-browser", "google-chrome")
    # Playwright keeps an event loop in this thread, which Django takes for async code.
    with patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="1"), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        try:
            page = browser.new_page(viewport={"width": 1400, "height": 900}, **options)
            page.set_default_timeout(_PATIENCE)
            yield page
        finally:
            browser.close()
            # Async code has connections of its own. The next browser's test would get them, with this one's database.
            for connection in connections.all(initialized_only=True):
                connection.close()
                del connections[connection.alias]


def log_in(page, url, password):
    page.goto(url)
    page.fill("#id_username", "admin")
    page.fill("#id_password", password)
    page.click("input[type=submit]")


@contextmanager
def overview_of(site):
    """A browser's page, logged in and on the overview. `page.fetched` has every address that it asked for."""
    port = free_port()
    # Not by the form. Django's view for it takes ATOMIC_REQUESTS, and so can find SQLite locked by a busy worker.
    (client := Client()).force_login(User.objects.create_superuser("admin"))
    site.spawn("-m", "django", "runserver", f"127.0.0.1:{port}", "--noreload", "--insecure")

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with chromium() as page:
        site.until(listening)
        page.fetched, page.errors = [], []
        page.on("request", lambda request: page.fetched.append(request.url))
        page.on("pageerror", page.errors.append)
        page.root = f"http://127.0.0.1:{port}{JOBS}"
        page.on("response", lambda answer: answer.status < 500 or print(answer.status, answer.url))
        session = {
            "name": "sessionid",
            "value": client.session.session_key,
            "url": f"http://127.0.0.1:{port}",
        }
        page.context.add_cookies([session])
        assert page.goto(f"{page.root}overview/").ok
        yield page


def look_at(page, name):
    """The page fits a wide screen and a phone. RETRYKIT_SCREENSHOTS names a folder for pictures of it."""
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("RETRYKIT_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True, animations="disabled")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not (found := barriers(page)), (name, scheme, found)


def barriers(page):
    """What axe-core finds against WCAG 2.1 AA, in the part of the page that is retrykit's."""
    page.evaluate("document.getAnimations().forEach(animation => animation.finish())")
    options = {"runOnly": ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"], "resultTypes": ["violations"]}
    found = Axe().run(page, "#content", options).response["violations"]
    return [
        (each["id"], node["html"][:100], node["failureSummary"][:200])
        for each in found
        for node in each["nodes"][:3]
    ]
