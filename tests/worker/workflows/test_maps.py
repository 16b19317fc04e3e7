"""The items of `map`, `starmap` and `chunks`: each follows its task's policy, and none is dropped or repeated."""

import pytest
from celery import chord, chunks, xmap, xstarmap

from celery_retrykit import erase, waiting_jobs
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import ledger

OPTIONS = {"include": ["tests.project.map_tasks"], "retrykit": {"PROTECT": ["items.*"]}}
OK = ["ok"]


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site):
    """With RabbitMQ there is no Redis, so the progress is kept in the database."""
    with make_site(request.param, **OPTIONS) as site:
        site.main = site.worker(concurrency=2)
        yield site


def starmap(site, name, key, *scripts):
    return xstarmap(
        site.app.signature(name), [(key, n, script) for n, script in enumerate(scripts)], app=site.app
    )


def runs(key, count):
    return [ledger.count(f"{key}.{n}") for n in range(count)]


def rows(site, key):
    return [row for row in site.rows() if key in (row.preview or "")]


@pytest.mark.parametrize("name", ["items.by_policy", "items.with_options"])
def test_items_are_retried_and_results_keep_their_order(site, key, name):
    scripts = [OK, ["fail", "fail", "ok"], OK, ["retry", "ok"], OK]
    items = [(key, n, script) for n, script in enumerate(scripts)]
    group = chunks(site.app.signature(name), items, 3, app=site.app).apply_async()
    assert [site.ended(result, 60) for result in group.results] == [[0, 1, 2], [3, 4]]
    assert runs(key, 5) == [1, 3, 1, 2, 1]
    assert [each["retries"] for each in ledger.read(f"{key}.1")] == [0, 1, 2]
    assert not rows(site, key)


def test_healthy_items_run_in_the_one_job(site):
    result = xmap(site.app.signature("items.double"), range(50), app=site.app).delay()
    assert site.ended(result, 60) == list(range(0, 100, 2))
    assert "items.double[" not in site.main.log()


@pytest.mark.parametrize(("name", "attempts"), [("items.by_policy", 3), ("items.plain", 1)])
def test_an_item_that_gives_up_has_a_row_of_its_own(site, key, name, attempts):
    result = starmap(site, name, key, OK, ["fail"] * attempts + OK, OK).apply_async(
        link_error=tasks.errback.s(key)
    )
    assert isinstance(site.ended(result, 60), OSError)
    assert runs(key, 3) == [1, attempts, 1]  # with no policy, it is not retried, as in Celery
    site.until(lambda: ledger.count(f"{key}.errback") == 1)
    (row,) = rows(site, key)
    assert (row.task_name, site.rows(result.id)) == (name, [])
    site.job(row.task_id).requeue()
    site.row(row.task_id, "resolved")
    assert runs(key, 3) == [1, attempts + 1, 1]
    site.until(lambda: site.state(result) == "SUCCESS")
    assert site.ended(result) == [0, 1, 2]


def test_a_requeue_resumes_the_chain_after_a_map(site, key):
    first = starmap(site, "items.by_policy", key, OK, ["giveup", "ok"], OK)
    result = (first | tasks.plain.s(key)).delay()
    waiting = site.job(result.parent.id)
    (row,) = rows(site, key)
    site.job(row.task_id).requeue()
    waiting.requeue()
    assert site.until(lambda: ledger.read(key), 60)[0]["value"] == [0, 1, 2]
    assert runs(key, 3) == [1, 2, 1]


def test_a_chord_waits_for_the_items(site, key):
    members = [starmap(site, "items.by_policy", f"{key}{n}", OK, ["fail", "ok"]) for n in range(2)]
    assert site.ended(chord(members, tasks.plain.s(), app=site.app).delay(), 60) == [[0, 1], [0, 1]]


@pytest.mark.parametrize("step", ["kill", "exit"])
def test_a_crash_is_put_down_to_its_item(site, key, step):
    assert site.ended(starmap(site, "items.by_policy", key, OK, [step, "ok"], OK).delay(), 90) == [0, 1, 2]
    assert runs(key, 3) == [1, 2, 1]


def test_a_plain_item_that_crashes_is_not_run_again(site, key):
    result = starmap(site, "items.plain", key, OK, ["kill", "ok"], OK).delay()
    assert type(site.ended(result, 90)).__name__ == "WorkerLostError"
    assert runs(key, 3) == [1, 1, 1]
    assert [row.reason for row in rows(site, key)] == ["crashed"]


def test_a_waiting_item_is_found_and_erased_alone(site, key):
    def waiting():
        return [job for job in waiting_jobs() if job.task_name == "items.by_policy"]

    result = starmap(site, "items.by_policy", key, OK, ["later:1h"], ["later:1h", "ok"]).delay()
    site.until(lambda: len(waiting()) == 2, 60)
    assert run("waiting", "--arg", "customer_id=1")[1].count("items.by_policy") == 1
    assert erase(key=key, customer_id=1).parked == 1
    (other,) = waiting()
    assert other.run_now()
    assert "erased" in str(site.ended(result, 90))
    assert runs(key, 3) == [1, 1, 2]


def test_a_malformed_item_gives_the_map_a_row_that_shows_no_value(site, key):
    items = [(key, 0, OK), 7]
    row = site.row(xstarmap(site.app.signature("items.plain"), items, app=site.app).delay().id)
    assert "list of arguments" in row.exception_message
    assert runs(key, 1) == [0]
    assert key not in run("show", row.task_id)[1]


def test_a_task_id_can_be_used_again(site, key):
    for count in (1, 2):
        starmap(site, "items.plain", key, OK, OK).apply_async(task_id=key, link=tasks.plain.s(key))
        site.until(lambda n=count: ledger.count(key) == n, 60)
        assert runs(key, 2) == [count] * 2


def test_a_task_that_is_not_protected_is_left_to_celery(site, key):
    assert isinstance(site.ended(starmap(site, "left_out", key, OK, ["fail"], OK).delay(), 60), OSError)
    assert (runs(key, 3), rows(site, key)) == ([1, 1, 0], [])


def test_the_next_worker_goes_on_where_a_killed_one_was(make_site, key):
    with make_site("rabbitmq", **OPTIONS) as site:
        result = starmap(site, "items.plain", key, OK, ["killworker"], OK).delay()
        site.worker(wait=False).process.wait(90)
        site.worker()
        assert type(site.ended(result, 90)).__name__ == "WorkerLostError"
        assert runs(key, 3) == [1, 1, 1]
        assert [row.reason for row in rows(site, key)] == ["crashed"]


def test_a_guard_holds_items_and_all_of_them_run(make_site, key):
    paced = {"PROTECT": ["items.*"], "TASKS": {"items.plain": {"rate": "20/s"}}}
    with make_site(**OPTIONS | {"retrykit": paced}) as site:
        site.worker(concurrency=2)
        assert site.ended(starmap(site, "items.plain", key, *[OK] * 30).delay(), 90) == list(range(30))
        assert runs(key, 30) == [1] * 30
