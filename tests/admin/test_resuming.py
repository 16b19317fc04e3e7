"""Steps, loops and lines on a job's page, and what a requeue asks."""

import pytest

from django_retrykit.admin.tracked import key_of
from tests.project import resuming_tasks as tasks
from tests.project.resuming_tasks import ran
from tests.resuming.test_order import held
from tests.support import ledger
from tests.support.browser import look_at, overview_of
from tests.support.people import Person

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(
        "redis", "postgresql", include=[tasks.__name__], retrykit={"TASKS": tasks.ORDERED}
    ) as site:
        site.worker(concurrency=2)
        yield site


def test_a_person_skips_an_interrupted_step_and_gives_its_result(site, key):
    job = site.job((result := tasks.steps.delay(key, charge=["kill"])).id)
    with overview_of(site) as page:
        page.goto(page.url.replace("overview", f"{job.pk}/change"))
        assert "Interrupted" in page.inner_text("#rk-progress")
        look_at(page, "interrupted")
        page.click("#rk-requeue")
        page.get_by_label("It happened").check()
        page.get_by_label("Its result").fill("ch_9")
        page.get_by_role("button", name="Yes, requeue").click()
        assert "The result must be JSON" in page.inner_text(".errornote")
        look_at(page, "interrupted-requeue")
        page.get_by_label("Its result").fill('{"id": "ch_9"}')
        page.get_by_role("button", name="Yes, requeue").click()
        site.row(result.id, "resolved")
        assert (site.ended(result), ran(key)) == ("ch_9", ["charge", "mail"])
        page.reload()
        assert "to skip the interrupted step" in page.inner_text(".rk-timeline")

        looping = tasks.loop.delay(f"{key}2", 500, 0.03, **{"60": ["gate"]})
        site.until(lambda: 60 in ran(f"{key}2"))
        page.goto(page.url.replace(f"{job.pk}/change", f"job/{key_of(looping.id)}"))
        assert all(words in page.inner_text("#rk-progress") for words in ("of 500 items", "a second", "left"))
        assert page.locator("progress").get_attribute("max") == "500"
        look_at(page, "loop")
        site.app.control.revoke(looping.id, terminate=True)
        ledger.write(f"{key}2.open")


def test_an_edit_asks_whether_to_resume_and_a_result_is_masked(site, key):
    job, ada = site.job(tasks.steps.delay(key, mail=["giveup", "ok"]).id), Person("ada")
    page = ada.open(f"{job.pk}/change/")
    assert ("ch_1" in page, "s3cret" in page, "s3cret" in ada.post(f"{job.pk}/reveal/")) == (
        True,
        False,
        True,
    )
    arguments = f'{{"key": "{key}", "email": "new", "mail": ["ok"]}}'
    form = ada.open(f"{job.pk}/edit/").send('name="generation"', arguments=arguments)
    assert ("Say whether it resumes or starts afresh" in form, "Start afresh" in form) == (True, True)
    assert "to start afresh" in form.send('name="generation"', arguments=arguments, progress="afresh")
    site.row(job.task_id, "resolved")
    assert ran(key) == ["charge", "mail", "charge", "mail"]


def test_the_pages_say_who_waits_for_whom(site, key):
    first, *later = (tasks.ordered.delay(key, number, **{"0": ["giveup"]}) for number in range(3))
    job, ada = site.job(first.id), Person("ada")
    last = next(each for each in held(site, later) if each.task_id == later[1].id)
    for address in ("overview/", "incidents/", f"{job.pk}/change/"):
        site.until(lambda address=address: "2 later jobs wait behind" in ada.open(address))
    page = ada.open(f"waiting/job/{last.key}/")
    assert "2 earlier jobs of its key must end first. The first has given up." in page
    assert page.follow("Find the first").found == [first.id]
