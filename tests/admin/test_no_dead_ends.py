"""In a browser, on PostgreSQL and with a worker: what is stranded or held says so, and goes on."""

import pytest
from playwright.sync_api import expect

from celery_retrykit import RequeueError, pause, resume, waiting_jobs
from celery_retrykit.operations import activity, moving
from celery_retrykit.operations.controls import pauses
from celery_retrykit.operations.search.jobs import find_jobs
from django_retrykit.models import FailedJob
from tests.project import tasks
from tests.support import ledger
from tests.support.browser import look_at, overview_of

pytestmark = pytest.mark.slow
POLICY = {"max_attempts": 6, "backoff": "50ms", "label": "partner"}


@pytest.fixture(scope="module")
def site(make_site):
    with make_site("redis", "postgresql", retrykit={"TASKS": {"by.settings": POLICY}}) as site:
        site.worker(concurrency=2)
        yield site


@pytest.fixture(scope="module")
def page(site):
    with overview_of(site) as page:
        yield page
        assert page.errors == []


def give_up(site, key, count, then):
    """These jobs go on with that script once they are requeued. Their part is the key."""
    for number in range(count):
        tasks.by_settings.delay(
            f"{key}{number}", ["giveup", *then], partner=key, note=f"Order ORD-88{number:02}"
        )
    site.until(lambda: FailedJob.objects.filter(part=key).count() == count)


def ask_to_requeue(page, key):
    page.goto(f"{page.root}confirm/?action=requeue&select_across=1&part={key}&_selected_action=0")


@pytest.mark.parametrize("failures", [1, 4])
def test_a_batch_whose_jobs_fail_and_then_succeed_needs_no_click(site, page, key, failures):
    give_up(site, key, 12, [*["fail"] * failures, "ok"])
    ask_to_requeue(page, key)
    page.get_by_role("button", name="Yes, requeue").click()
    expect(page.get_by_text("All succeeded")).to_be_visible()
    batch = site.runtime.batches.get(page.url.split("/")[-2])
    assert (batch.heard.ok == 12) == (failures == 1)


def test_a_batch_says_that_it_waits_for_retries(site, page, key):
    give_up(site, key, 6, ["later:1h", "ok"])
    ask_to_requeue(page, key)
    page.get_by_role("button", name="Yes, requeue").click()
    expect(page.locator("#rk-note")).to_contain_text("are waiting for a retry")

    def all_have_succeeded():
        for job in waiting_jobs("by.settings"):
            job.run_now()
        return FailedJob.objects.filter(part=key, status="resolved").count() == 6

    site.until(all_have_succeeded)


def test_a_mistyped_queue_is_caught_first_and_is_no_dead_end(site, page, key):
    give_up(site, key, 3, ["ok"])
    typo = f"{site.queue}p"
    ask_to_requeue(page, key)
    page.fill("[name=queue]", typo)
    page.get_by_role("button", name="Yes, requeue").click()
    expect(page.locator(".errornote")).to_contain_text(f"Did you mean '{site.queue}'? Nothing has been sent.")
    look_at(page, "mistyped-queue")
    page.get_by_label(f"Send to {typo} all the same").check()
    page.get_by_role("button", name="Yes, requeue").click()
    expect(page.get_by_text("3 jobs requeued")).to_be_visible()
    fresh, cancelled = (tasks.play.apply_async((f"{key}{name}", ["ok"]), queue=typo) for name in "ab")
    assert next(find_jobs(task_id=cancelled.id)).cancel()
    page.goto(page.root + "overview/")
    expect(page.locator("#rk-troubles")).to_contain_text("which has 5 jobs")
    look_at(page, "stranded")
    page.get_by_role("link", name="Move them").click()
    look_at(page, "move")
    page.select_option("[name=to]", site.queue)
    page.get_by_role("button", name="Move them").click()
    expect(page.get_by_text("5 jobs moved")).to_be_visible()
    site.until(lambda: FailedJob.objects.filter(part=key, status="resolved", queue=site.queue).count() == 3)
    stored = (site.runtime.failures.message(job.job_id) for job in FailedJob.objects.filter(part=key))
    assert {site.runtime.codec.load(message).route.queue for message in stored} == {site.queue}
    site.until(lambda: next(find_jobs(task_id=fresh.id)).state == "succeeded")
    assert [event.what for event in next(find_jobs(task_id=fresh.id)).story].count("sent") == 1
    site.until(lambda: site.state(cancelled) == "REVOKED")
    assert [ledger.count(f"{key}{name}") for name in "012ab"] == [2, 2, 2, 1, 0]
    expect(page.locator("#rk-troubles")).not_to_contain_text("reads the queue")


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_on_redis_a_message_that_is_being_moved_outlives_its_mover(make_site, key, prefix, monkeypatch):
    with make_site("redis") as site:
        site.app.conf.broker_transport_options = {"global_keyprefix": f"{prefix}{key}" if prefix else ""}
        result = tasks.play.apply_async((key, ["ok"]), queue=key, priority=6)
        with site.app.connection_for_write() as connection:
            channel = connection.default_channel
            monkeypatch.setattr(channel.qos, "append", lambda *_: None)  # as if it had been killed just then
            message = site.runtime.broker.take(channel, key)
            assert (message.headers["id"], site.runtime.broker.take(channel, key)) == (result.id, None)
            channel.qos.restore_by_tag(message.delivery_tag)
            assert channel._get(key)["headers"]["id"] == result.id


def test_a_move_on_rabbitmq(make_site, key):
    with make_site("rabbitmq") as site:
        site.worker()
        with site.without_retrykit():
            site.celery("worker", "-P", "solo", "-l", "INFO", "-Q", f"{key}-theirs").wait_for("ready")
        with pytest.raises(RequeueError, match="A worker reads"):
            site.until(lambda: moving.move(site.runtime, f"{key}-theirs", site.queue, "ada"))
        results = [tasks.play.apply_async((key, ["ok"]), {"n": n}, queue=f"{key}-unread") for n in range(3)]
        site.until(lambda: moving.length_of(site.runtime, f"{key}-unread") == 3)
        moves = [
            moving.move(site.runtime, name, site.queue, "ada") for name in (f"{key}-unread", f"{key}-none")
        ]
        site.until(lambda: ledger.count(key) == 3)
        assert (moves, [run["id"] for run in ledger.read(key)]) == ([3, 0], [each.id for each in results])
        assert moving.length_of(site.runtime, f"{key}-unread") == 0


def test_a_requeue_into_a_pause_names_it(site, page, key):
    give_up(site, key, 7, ["ok"])
    pause("by.*", f"partner={key}", by="bob")
    site.until(lambda: tasks.by_settings.delay(key, ["ok"], partner=key) and list(waiting_jobs()))
    words = f"The pause of by.*[partner={key}], set by bob, holds such jobs until someone ends it."
    ask_to_requeue(page, key)
    expect(page.get_by_text(words)).to_be_visible()
    page.get_by_role("button", name="Yes, requeue").click()
    expect(page.locator("#rk-note")).to_have_text(words)
    look_at(page, "batch-in-a-pause")
    resume("by.*", f"partner={key}")
    expect(page.get_by_text("All succeeded")).to_be_visible()


def test_a_form_that_has_refreshed_still_says_who_was_first(site, page):
    page.goto(page.root + "pauses/")
    page.fill("[name=task]", "patient")
    page.fill("[name=until]", "5m")
    pause("patient", by="bob")
    expect(page.locator("#rk-pauses")).to_contain_text("By bob")
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.get_by_text("since you looked, patient was paused by bob")).to_be_visible()
    assert pauses.find(site.runtime, "patient", None).until is None
    page.fill("[name=task]", "by.*")
    page.fill("[name=key]", "Hooli")
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.get_by_text("No recent job has the key 'Hooli'")).to_be_visible()
    look_at(page, "pause-preview")


def test_a_job_is_found_by_a_word_and_its_page_follows_it(site, page, key):
    tasks.play.delay(key, ["later:1h", "ok"], to=f"Linus <{key}@example.com>")
    site.until(lambda: list(waiting_jobs("play")))
    page.goto(page.root + "trends/")
    page.get_by_label("Find any job").fill(f"{key}@example.com")
    page.keyboard.press("Enter")
    page.locator("#rk-list").get_by_role("link", name="play").click()
    with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("button", name="Cancel").click()
    assert ("Cancel this job?" in asked.value.message, len(list(waiting_jobs("play")))) == (True, 1)
    look_at(page, "waiting-job")
    page.get_by_role("button", name="Run now").click()
    expect(page.locator("#rk-lead")).to_contain_text("Succeeded")
    assert activity.latest(site.runtime, None)[0].verb == "made due"
