"""`retrykit console`, in a project that has neither `auth` nor `sessions`."""

import re

import psutil
import pytest
import requests
from playwright.sync_api import expect

from celery_retrykit.cli.output import user
from celery_retrykit.operations import activity
from django_retrykit.models import FailedJob
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support.browser import PAGES, chromium, look_at

pytestmark = pytest.mark.slow
ROWS = "django_retrykit/failedjob/"
MANAGE = """
import os
os.environ["DJANGO_SETTINGS_MODULE"] = "tests.project.bare_settings"
import django.core.management, tests.project.app
django.core.management.execute_from_command_line()
"""


@pytest.fixture(scope="module")
def site(make_site):
    with make_site("redis", "postgresql") as site:
        site.worker()
        yield site


def command(site, *words):
    return site.spawn("-c", MANAGE, "retrykit", *words)


def start(site, *options):
    process = command(site, "console", "--port", "0", *options).wait_for("Ctrl-C")
    link = re.search(r"http://\S+", process.log())[0]
    return process, link, link.partition("?")[0]


def fail(site, key):
    return site.job(tasks.play.delay(key, ["giveup", "ok"], token="s3cret", order_id=4711).id)


def test_every_page_opens_and_a_requeue_is_recorded(site, key):
    process, link, root = start(site)
    with chromium() as page:
        faults = []
        page.on("pageerror", faults.append)
        page.on(
            "response",
            lambda answer: answer.status < 400 or "favicon" in answer.url or faults.append(answer.url),
        )
        page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
        page.goto(link)
        assert page.url == f"{root}{ROWS}overview/"
        for address in PAGES:
            page.goto(f"{root}{ROWS}{address}")
            look_at(page, f"empty-{address.strip('/')}")
        job = fail(site, key)
        page.goto(f"{root}{ROWS}{job.pk}/change/")
        page.get_by_role("button", name="Reveal secrets").click()
        expect(page.get_by_text("s3cret")).to_be_visible()
        page.goto(f"{root}{ROWS}?q=4711")
        look_at(page, "rows-without-the-admin")
        page.check("#action-toggle")
        page.select_option("[name=action]", "requeue")
        page.click("button[name=index]")
        page.get_by_role("button", name="Yes, requeue").click()
        expect(page.get_by_text("1 job requeued.")).to_be_visible()
    site.row(job.task_id, "resolved")
    assert [(each.verb, each.by) for each in activity.latest(site.runtime, job.job_id)] == [
        ("requeued", user()),
        ("revealed", user()),
    ]
    assert (faults, process.log().count(link.partition("=")[2]), "Traceback" in process.log()) == (
        [],
        1,
        False,
    )
    process.kill()


def test_who_is_let_in(site, key):
    job, (process, link, root), (reader, reading_link, reading_root) = (
        fail(site, key),
        start(site),
        start(site, "--read-only"),
    )
    listening = psutil.Process(process.pid).net_connections()
    assert [each.laddr.ip for each in listening if each.status == "LISTEN"] == ["127.0.0.1"]
    wrong = [root, f"{root}?secret=", f"{root}?secret=\u00e9", f"{root}?{reading_link.partition('?')[2]}"]
    assert {requests.get(address, timeout=10).status_code for address in wrong} == {403}
    browser, discard = requests.Session(), {"action": "discard", "_selected_action": job.pk, "post": "yes"}
    assert browser.get(link, headers={"Host": "shop.test"}).status_code == 400
    assert (browser.get(link).status_code, browser.get(reading_link).status_code) == (200, 200)
    assert browser.post(root + ROWS, discard).status_code == 403  # it has no CSRF token
    assert browser.get(f"{root}{ROWS}{job.pk}/history/").status_code == 404

    shown = browser.get(f"{reading_root}{ROWS}{job.pk}/change/").text
    assert ("4711" in shown, re.findall("s3cret|<button[^>]*submit", shown)) == (True, [])
    token = {"csrfmiddlewaretoken": browser.cookies["retrykit_csrftoken"]}
    for address in ("", f"{job.pk}/reveal/"):
        assert browser.post(reading_root + ROWS + address, discard | token).status_code == 403
    assert FailedJob.objects.get(pk=job.pk).history == job.history

    command(site, "console", "--port", root.split(":")[2].strip("/")).wait_for("Choose another with --port")
    process.kill(), reader.kill()


def test_doctor_says_how_the_console_is_reached(site):
    command(site, "doctor").wait_for("Run `retrykit console` to open it")
    assert "/admin/django_retrykit/failedjob/overview/" in run("doctor")[1]


def test_it_needs_the_django_app(make_site):
    with make_site("redis", None):
        assert run("console") == (1, "The console needs Django, with django_retrykit in INSTALLED_APPS.")
