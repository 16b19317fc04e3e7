import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

from tests.support import servers
from tests.support.browser import chromium, log_in
from tests.support.needs import until
from tests.support.site import ROOT


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_demo_tells_its_story_and_stops_all_that_it_started(tmp_path):
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("REDIS_URL", "DJANGO_SETTINGS_MODULE")
    }
    output = tmp_path / "output"
    with open(output, "w") as file:
        demo = subprocess.Popen(
            [sys.executable, ROOT / "example_project/demo.py", "--webhooks", "20"], stdout=file, env=env
        )
    try:
        until(lambda: "Your turn" in output.read_text() or demo.poll() is not None, 400, output.read_text)
        text, started = output.read_text(), psutil.Process(demo.pid).children(recursive=True)
        for words in (
            "retry in",
            "succeeded at attempt 2",
            "gave up",
            "warehouse is open",
            "warehouse is closed",
            "delivered with no click",
            "are back, from their records",
            "Charges of the card: 1.",
            "Prices fetched: 300 of 300.",
            "arrived as 11, 15, 16, 20.",
        ):
            assert words in text
        with chromium() as page:
            log_in(page, re.search(r"Admin: +(\S+)", text)[1], re.search(r"Password: (\S+)", text)[1])
            page.get_by_role("button", name="Requeue").first.click()
            page.get_by_role("button", name="Yes, requeue").click()
            expect(page.get_by_role("heading", name="Requeue of 19 jobs")).to_be_visible()
            page.get_by_role("searchbox").fill("4711")
            page.get_by_role("searchbox").press("Enter")
            failed = page.locator("#rk-list tr", has=page.locator(".rk-failed"))
            failed.get_by_role("link", name="shop.tasks.ship").first.click()
            page.get_by_role("link", name="Requeue the workflow's 2 failed jobs").click()
            page.get_by_role("button", name="Yes, requeue").click()
            finished = "Order 4711 is on its way: post-4711, airmail-4711, freight-4711."
            until(lambda: finished in output.read_text(), 60, output.read_text)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
        until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started))
    finally:
        if demo.poll() is None:
            servers.kill_tree(demo)
