"""The admin of a site, served by Django and driven in Chromium."""

import os
import socket
from contextlib import contextmanager, suppress
from unittest.mock import patch

from django.contrib.auth.models import User
from playwright.sync_api import sync_playwright

from tests.support.needs import free_port, program

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium(**options):
    path = program("chromium", "chromium-browser", "google-chrome")
    # Playwright keeps an event loop in this thread, which Django takes for async code.
    with patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="1"), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser.new_page(viewport={"width": 1400, "height": 900}, **options)
        browser.close()


def log_in(page, url, password):
    page.goto(url)
    page.fill("#id_username", "admin")
    page.fill("#id_password", password)
    page.click("input[type=submit]")


@contextmanager
def overview_of(site):
    """A browser's page, logged in and on the overview. `page.fetched` has every address that it asked for."""
    port = free_port()
    User.objects.create_superuser("admin", password="password")
    site.spawn("-m", "django", "runserver", f"127.0.0.1:{port}", "--noreload", "--insecure")

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with chromium() as page:
        site.until(listening)
        page.fetched, page.errors = [], []
        page.on("request", lambda request: page.fetched.append(request.url))
        page.on("pageerror", page.errors.append)
        log_in(page, f"http://127.0.0.1:{port}/admin/django_retrykit/failedjob/overview/", "password")
        yield page
