"""A workflow on a job's page, in the confirmations and at the terminal."""

import json
import re
from unittest.mock import patch

import pytest
from celery import chord, group
from click.testing import CliRunner

from celery_retrykit import find_jobs, waiting_jobs
from celery_retrykit.cli import retrykit
from celery_retrykit.jobs import chords
from django_retrykit.admin.tracked import key_of
from django_retrykit.models import FailedJob
from tests.project import order_tasks
from tests.support import ledger
from tests.support.browser import look_at, overview_of
from tests.support.people import Person

pytestmark = pytest.mark.slow
TASKS = ["tests.project.order_tasks"]


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(include=TASKS) as site:
        site.worker(concurrency=2)
        yield site


@pytest.fixture
def step(site, key):
    FailedJob.objects.all().delete()
    return steps_of(site, key)


def steps_of(site, key):
    def step(name, serializer="json", **kwargs):
        return site.app.signature(f"order.{name}", kwargs={"run": key, **kwargs}, serializer=serializer)

    return step


def failed(site, task, count=1):
    jobs = FailedJob.objects.filter(task_name=f"order.{task}", status="failed")
    site.until(lambda: jobs.count() == count)
    return jobs.first()


def page_saying(site, job, *texts):
    """The other jobs' records may be written a moment after its row."""
    ada, pages = Person("ada"), []

    def says():
        pages[:] = [ada.open(f"{job.pk}/change/")]
        return all(text in pages[0] for text in texts)

    try:
        site.until(says)
    finally:
        print(pages)
    return pages[0]


def run(site, *words):
    return CliRunner().invoke(retrykit, words, obj=site.app).output


def ran(key):
    return sorted(entry["name"].removeprefix("order.") for entry in ledger.read(key))


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_a_step_shows_the_real_tasks_and_its_errback(site, key, step, serializer):
    pack = step("pack", serializer, fails=True, token="s3cret").on_error(step("refund").set(immutable=True))
    (step("reserve", token="s3cret") | pack | group(step("ship"), step("email")) | step("total")).delay()
    job, called = failed(site, "pack"), "The errback order.refund has already been called."
    goes_on = "A requeue that succeeds goes on with order.ship, order.email and order.total."
    page = page_saying(site, job, "order.reserve Succeeded", called, goes_on)
    assert re.search(
        "order.pack Failed This job .* At the same time order.ship Not started order.email Not started "
        "order.total Not started",
        page.text,
    )
    assert ("celery.chord" in page, "s3cret" in page) == (False, False)
    assert "order.reserve Succeeded This job" in page.follow("order.reserve")
    for text in (Person("ada").ask("requeue", [job]).text, run(site, "requeue", job.task_id, "--dry-run")):
        assert (called in text, goes_on in text) == (True, True)
    assert "never reaches order.ship, order.email and order.total" in Person("ada").ask("discard", [job])
    shown = run(site, "show", job.task_id)
    assert (
        f"order.pack: failed [{job.task_id}]  <- this job\n  At the same time:\n    - order.ship: not started"
        in shown
    )
    steps = json.loads(run(site, "show", job.task_id, "--json"))["workflow"]["steps"]
    assert [each.get("state") for each in steps] == ["succeeded", "failed", None, "not started"]


def test_one_button_finishes_a_chord_and_leaves_another_alone(site, key, step):
    members = [step("ship", fails=True), step("email", fails=True), step("charge", fails=True)]
    result = chord(members, step("total").on_error(step("refund").set(immutable=True))).delay()
    job = failed(site, "ship")
    chord([step("pack", fails=True), step("reserve")], step("reserve")).delay()
    other = failed(site, "pack")
    page = page_saying(
        site,
        job,
        "1 other job of this workflow has failed: order.email.",
        "A recovery has already run for 1 job of order.charge",
        "The errback order.refund has already been called.",
    )
    confirmation = page.follow("Requeue the workflow's 2 failed jobs")
    assert ("other job" in confirmation, "goes on with order.total, once every member" in confirmation) == (
        False,
        True,
    )
    ledger.write(f"{key}.mended")
    assert "2 jobs requeued" in confirmation.send()
    site.until(lambda: site.state(result) == "SUCCESS")
    assert site.ended(result) == "order.total"
    assert site.row(other.task_id).generation == 0
    recovered = FailedJob.objects.get(status="recovered")
    page_saying(site, recovered, "order.total Succeeded", "runs no other step again")


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("body", ["task", "group"])
def test_after_a_discard_no_page_promises_an_end(site, key, step, serializer, body):
    after = step("total") if body == "task" else group(step("total"), step("email"))
    chord([step("held", serializer, fails=True) for _ in range(2)], after).delay()
    failed(site, "held", 2).discard()
    job = failed(site, "held")
    page = page_saying(
        site, job, "since the chord cannot finish", "order.held that it waits for was discarded"
    )
    assert "goes on with" not in page
    assert "cannot finish" in run(site, "requeue", "--workflow", job.task_id, "--dry-run")
    if (serializer, body) != ("pickle", "group"):  # its row then has only the name of one task
        page = page_saying(site, job, "order.total Never ran").follow("order.total")
        assert ("cannot be requeued" in page, 'id="rk-requeue"' in page.response.text) == (True, False)
        assert "Requeue 1 job?" in page.follow("Requeue the workflow's 1 failed job")


def test_a_chord_inside_one_that_cannot_finish_still_can(site, key, step):
    chord(
        [chord([step("ship", fails=True), step("pack")], step("email")), step("held", fails=True)],
        step("total"),
    ).delay()
    failed(site, "held").discard()
    page_saying(site, failed(site, "ship"), "goes on with order.email, but does not reach order.total")


def test_chunks_have_the_name_of_their_task(site, key, step):
    chunks = order_tasks.label.chunks([(number,) for number in range(60)], 2).group()
    (step("pack") | chunks | step("total", fails=True)).delay()
    page_saying(site, failed(site, "total"), "A group of 30 jobs order.label (starmap) 30 succeeded")


def test_a_chord_that_has_no_record_is_promised_nothing(site, key, step):
    members = [step("ship", "pickle", fails=True), step("pack")]  # a pickle hides the chord's stamp
    chord(members, step("total").on_error(step("refund").set(immutable=True))).delay()
    job = failed(site, "ship")
    site.until(lambda: "refund" in ran(key))
    with patch.object(chords, "progress", return_value=None):
        page_saying(site, job, "may not reach order.total", "order.refund may already have been called")


def test_a_large_group_is_one_box(site, key, step):
    chord([step("ship", fails=number % 4 == 0) for number in range(40)], step("total")).delay()
    job = failed(site, "ship", 10)
    page = page_saying(
        site, job, "A group of 40 jobs order.ship 10 failed 30 succeeded", "9 other jobs", "30 of 40 so far"
    )
    assert page.response.text.count('class="rk-step ') <= 7
    ledger.write(f"{key}.mended")
    assert "10 jobs requeued" in run(site, "requeue", "--workflow", job.task_id)
    page_saying(site, job, "order.ship 40 succeeded", "order.total Succeeded")


def test_a_long_chain_leaves_out_its_middle(site, key, step):
    canvas = step("pack", fails=True)
    for _ in range(59):
        canvas |= step("ship")
    (canvas | step("total")).delay()
    page_saying(site, failed(site, "pack"), "20 more steps order.total Not started")


def test_a_replacement_that_has_failed_holds_up_the_job_that_it_replaced(site, key, step):
    (step("reserve", replacement=step("pack", fails=True) | step("ship")) | step("total")).delay()
    page_saying(site, failed(site, "pack"), "order.ship Not started", "order.total Not started")


def test_a_waiting_job_and_its_cancel(site, key, step):
    result = (step("pack").set(countdown=3600) | step("ship")).delay()
    (parked,) = site.until(lambda: [job for job in waiting_jobs() if job.task_id == result.parent.id])
    assert "order.ship Not started" in Person("ada").open(f"waiting/job/{parked.key}/")
    site.until(lambda: next(find_jobs(task_id=parked.task_id)).story)
    sentence = "does not reach order.ship unless the job is requeued"
    assert sentence in Person("ada").open(f"job/{key_of(parked.task_id)}/").follow("Cancel")
    assert "order.ship: not started" in run(site, "jobs", parked.task_id)
    assert sentence in run(site, "jobs", parked.task_id, "--cancel")


def test_many_workflows_are_summed_up(site, key, step):
    for _ in range(22):
        (step("pack", fails=True).on_error(step("refund").set(immutable=True)) | step("ship")).delay()
    confirmation = Person("ada").ask_for_incident("requeue", failed(site, "pack", 22))
    assert "In 20 workflows: The errback order.refund has already been called." in confirmation
    assert "In 2 of those, an errback has already been called: order.refund." in confirmation


def test_a_row_of_an_earlier_release_and_a_job_that_stands_alone(site, key, step):
    (step("pack", fails=True) | step("ship")).delay()
    step("email", fails=True).delay()
    job, alone = failed(site, "pack"), failed(site, "email")
    FailedJob.objects.filter(pk=job.pk).update(outline=None, workflow=None, workflow_group=None)
    page_saying(site, job, "order.ship Not started", "goes on with order.ship")
    assert "Workflow" not in Person("ada").open(f"{alone.pk}/change/")


def test_the_drawing_fits_its_screen(site, key, step):
    pack = step("pack", fails=True, token="s3cret").on_error(step("refund").set(immutable=True))
    members = [pack | step("ship"), chord([step("email"), step("charge", fails=True)], step("total"))]
    many = group([step("email") for _ in range(30)])
    (step("reserve") | chord(members, step("total")) | many).delay()
    job = failed(site, "pack")
    page_saying(site, job, "order.total Succeeded")
    with overview_of(site) as page:
        page.goto(page.url.replace("overview", f"{job.pk}/change"))
        assert page.locator("[aria-current=step]").inner_text().startswith("order.pack")
        look_at(page, "workflow")


@pytest.mark.parametrize("database", ["sqlite", None])
def test_without_tracking_the_rows_tell_what_they_can(make_site, key, database):
    with make_site(database=database, include=TASKS, retrykit={"TRACK": False} if database else {}) as site:
        site.worker()
        step = steps_of(site, key)
        result = (
            step("reserve") | group(step("ship", fails=True), step("email", fails=True)) | step("total")
        ).delay()
        (row, _) = site.until(lambda: len(site.rows()) == 2 and site.rows())
        shown = run(site, "show", row.task_id)
        for text in (
            "- order.ship: failed",
            "- order.email: failed",
            "order.total: not started",
            "is not tracked",
        ):
            assert text in shown
        ledger.write(f"{key}.mended")
        assert "2 jobs requeued" in run(site, "requeue", "--workflow", row.task_id)
        site.until(lambda: site.state(result) == "SUCCESS")
        assert ran(key) == ["email", "reserve", "ship", "total"]
