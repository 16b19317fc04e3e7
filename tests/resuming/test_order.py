"""Ordered jobs on real workers."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain, group
from django.db import connection, transaction
from kombu.exceptions import OperationalError

from celery_retrykit import PolicyError, RetryPolicy, erase, find_jobs, pause, resume, waiting_jobs
from celery_retrykit.alerts.conditions import incidents
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.policy.describe import describe
from django_retrykit.models import Turn
from tests.project import resuming_tasks as tasks
from tests.project.resuming_tasks import ran
from tests.support import ledger, servers
from tests.support.people import Person
from tests.support.site import Site

slow = pytest.mark.slow
OPTIONS = {"include": [tasks.__name__], "retrykit": {"TASKS": tasks.ORDERED}, "dead_after": 1}


@pytest.fixture(scope="module")
def site(make_site):
    limited = {"ordered.limited": tasks.ORDERED["ordered"] | {"concurrency": {"limit": 1}}}
    with make_site(
        "redis", "postgresql", **OPTIONS | {"retrykit": {"TASKS": tasks.ORDERED | limited}}
    ) as site:
        site.worker(concurrency=3)
        yield site


def ended(key, customer="a"):
    return [end["name"] for end in ledger.read(f"{key}.ends") if end["customer"] == customer]


def held(site, results):
    """Wait until these are parked for their turns."""
    wanted = {result.id for result in results}
    site.until(lambda: wanted <= {job.task_id for job in waiting_jobs() if job.why.startswith("order")})
    return [job for job in waiting_jobs() if job.task_id in wanted]


def no_line_is_left(site):
    site.until(lambda: not Turn.objects.filter(line__isnull=False).exists())


@slow
@pytest.mark.parametrize(
    ("broker", "database"),
    [("redis", "sqlite"), ("rabbitmq", "mariadb"), ("quorum", "postgresql"), ("sqs", "postgresql")],
)
def test_each_key_keeps_its_order_through_retries_snoozes_and_crashes(make_site, key, broker, database):
    with make_site(broker, database, **OPTIONS) as site:
        site.worker(concurrency=3)
        rng, customers = random.Random(1), "abc"
        for number in range(18):
            script = rng.choice([["ok"], ["fail", "ok"], ["snooze:0.1", "fail", "ok"], ["kill", "ok"]])
            tasks.ordered.delay(key, number, customers[number % 3], **{str(number): script})
        site.until(lambda: ledger.count(f"{key}.ends") == 18, 90)
        for start, customer in enumerate(customers):
            starts = [run["name"] for run in ledger.read(key) if run["customer"] == customer]
            assert (ended(key, customer), starts) == (list(range(start, 18, 3)), sorted(starts))
        no_line_is_left(site)


@slow
@pytest.mark.parametrize("database", ["postgresql", "mariadb"])
def test_the_order_is_that_of_the_commits_and_no_sender_waits_for_another(make_site, key, database):
    with make_site("redis", database, **OPTIONS) as site:
        has_sent, may_commit = threading.Event(), threading.Event()

        def slow_sender():
            site.app.set_current()
            with transaction.atomic():
                for number, customer in ((3, "a"), (4, "a"), (6, "b")):
                    tasks.ordered.delay(key, number, customer)
                has_sent.set()
                assert may_commit.wait(60)
            connection.close()

        with ThreadPoolExecutor(1) as thread:
            late = thread.submit(slow_sender)
            assert has_sent.wait(60)
            with transaction.atomic():
                tasks.ordered.delay(key, 5, "b")
                tasks.ordered.delay(key, 1)
            with transaction.atomic():
                tasks.ordered.delay(key, 99)
                transaction.set_rollback(True)
            tasks.ordered.delay(key, 2)
            may_commit.set()
            late.result()
        site.worker(concurrency=3)
        no_line_is_left(site)
        assert (ended(key), ended(key, "b")) == ([1, 2, 3, 4], [5, 6])


@slow
@pytest.mark.parametrize("way_on", ["requeue", "afresh", "discard", "delete", "erase"])
def test_later_jobs_wait_behind_one_that_gave_up(site, key, way_on):
    first = tasks.ordered.delay(key, 0, name=key, **{"0": ["giveup", "ok"]})
    later = [tasks.ordered.apply_async((key, number), expires=10) for number in (1, 2)]
    assert site.ended(tasks.ordered.delay(key, 3, "b")) == 3
    job = site.job(first.id)
    assert all(each.is_held and each.due_at.year == 9999 for each in held(site, later))
    (incident,) = (each for each in incidents(site.runtime) if each.ref == job.fingerprint)
    site.until(lambda: "2 later jobs wait behind it" in incident.describe()[1])
    match way_on:
        case "requeue" | "afresh":
            job.requeue(afresh=way_on == "afresh")
        case "discard":
            job.discard()
        case "delete":
            job.delete()
        case "erase":
            erase(name=key)
    no_line_is_left(site)
    assert ended(key) == [0, 1, 2][way_on not in ("requeue", "afresh") :]


@slow
def test_with_skip_they_go_on_and_a_requeued_job_goes_to_the_end(site, key):
    scripts = {"0": ["giveup", "ok"], "1": ["gate"]}
    first, *later = (tasks.skipping.delay(key, number, **scripts) for number in range(3))
    site.until(lambda: 1 in ran(key))
    site.job(first.id).requeue()
    held(site, [first, later[1]])
    ledger.write(f"{key}.open")
    site.row(first.id, "resolved")
    assert ended(key) == [1, 2, 0]


@slow
def test_a_cancelled_or_revoked_job_gives_up_its_turn_and_run_now_does_not_jump_the_line(site, key):
    jobs = [tasks.ordered.delay(key, number, **{"0": ["gate"]}) for number in range(5)]
    held(site, jobs[1:])
    assert next(find_jobs(task_id=jobs[1].id)).cancel()
    jobs[2].revoke()
    assert held(site, jobs[4:])[0].run_now()
    site.until(
        lambda: [job for job in waiting_jobs() if job.task_id == jobs[4].id and job.due_at.year == 9999]
    )
    ledger.write(f"{key}.open")
    no_line_is_left(site)
    assert ended(key) == [0, 3, 4]


@slow
def test_an_edit_of_the_key_moves_the_job_to_its_new_line(site, key):
    first, second = (tasks.ordered.delay(key, number, **{"0": ["giveup"]}) for number in range(2))
    held(site, [second])
    site.job(first.id).requeue(kwargs={"customer": "b"})
    no_line_is_left(site)
    assert (ended(key), ended(key, "b")) == ([1], [0])


@slow
def test_a_job_whose_sender_lacks_retrykit_takes_its_place_on_arrival(site, key):
    script = f"""
from celery import Celery
app = Celery(broker={site.config["broker"]!r})
for number in range(12):
    app.send_task("ordered", ({key!r}, number), {{"0": ["fail", "ok"]}}, queue={site.queue!r})
"""
    site.spawn("-c", script)
    site.until(lambda: len(ended(key)) == 12)
    assert ended(key) == list(range(12))


@slow
def test_it_holds_beside_a_pause_a_guard_a_countdown_uniqueness_and_workflows(site, key):
    pause("ordered.limited")
    for number in range(4):
        tasks.limited.apply_async((key, number), {"1": ["fail", "ok"]}, countdown=0.5 * (number == 0))
    resume("ordered.limited")
    with transaction.atomic():
        for number in (4, 5, 4, 6):
            tasks.unique_ordered.delay(key, number, "b")
    steps = [tasks.ordered.si(key, number, "c", **{"7": ["fail", "ok"]}) for number in range(7, 12)]
    assert site.ended(chain(group(steps[:3]), *steps[3:]).delay()) == 11
    no_line_is_left(site)
    assert [ended(key, customer) for customer in "abc"] == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9, 10, 11]]


@slow
def test_a_job_that_replaces_itself_keeps_its_place(site, key):
    jobs = [tasks.replacing.delay(key, 0, **{"0": ["gate"]}), tasks.replacing.delay(key, 1)]
    held(site, jobs[1:])
    ledger.write(f"{key}.open")
    no_line_is_left(site)
    assert ended(key) == [0, 100, 1, 101]


@slow
def test_a_copy_of_a_job_that_has_run_is_dropped(site, key):
    jobs = [tasks.ordered.delay(key, number, **{"0": ["gate"]}) for number in range(2)]
    copy = site.runtime.codec.load(site.runtime.database.parking.peek(held(site, jobs[1:])[0].key).message)
    ledger.write(f"{key}.open")
    no_line_is_left(site)
    site.runtime.publisher.publish(copy)
    site.until(lambda: f"{jobs[1].id}]: dropped" in site.processes[0].log())
    assert ran(key) == [0, 1]


@slow
def test_a_killed_worker_leaves_no_key_stuck(make_site, key):
    with make_site("rabbitmq", "postgresql", **OPTIONS) as site:
        for number in range(4):
            tasks.ordered.delay(key, number, **{"1": ["killworker", "ok"]})
        site.worker(concurrency=2, wait=False).process.wait(120)
        site.worker(concurrency=2)
        no_line_is_left(site)
        assert (ran(key), site.rows()) == ([0, 1, 1, 2, 3], [])


@slow
def test_without_tracking_a_person_can_stop_waiting_for_a_job_that_the_broker_lost(make_site, key):
    with make_site(**OPTIONS | {"retrykit": {"TASKS": tasks.ORDERED, "TRACK": False}}) as site:
        tasks.ordered.delay(key, 0)
        site.app.control.purge()
        second = tasks.ordered.delay(key, 1)
        site.worker()
        page = Person("ada").open(f"waiting/job/{held(site, [second])[0].key}/")
        first = page.response.context["ahead"].first.id
        assert ("The first is not tracked" in page, "Run now" in page) == (True, False)
        for words in ("go on without the first", "Nothing changed"):
            assert words in page.person.post(f"{page.address}stop-waiting/", first=first)
        assert (site.ended(second), ran(key)) == (1, [1])


@slow
def test_with_the_database_down_no_job_runs_out_of_turn(tmp_path, redis_server, key):
    with (
        servers.PostgreSQL() as database,
        Site(tmp_path, redis_server.url, redis_server.url, database.database(), **OPTIONS) as site,
    ):
        site.worker(concurrency=2)
        jobs = [tasks.ordered.delay(key, number, **{"0": ["gate"]}) for number in range(3)]
        held(site, jobs[1:])
        database.stop()
        with pytest.raises(OperationalError, match="its turn cannot be stored"):
            tasks.ordered.delay(key, 99)
        ledger.write(f"{key}.open")
        assert (site.ended(jobs[0]), ran(key)) == (0, [0])
        database.start()
        connection.close()
        assert (site.ended(jobs[2], 60), ran(key)) == (2, [0, 1, 2])


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("customer", "runs in order for each customer, and the later jobs wait"),
        ({"key": "customer", "on_give_up": "skip"}, "for each customer, and the later jobs go on"),
        (True, "runs in order, and"),
    ],
)
def test_the_forms_of_the_field(written, words):
    assert words in describe(RetryPolicy(ordered=written))


def test_a_mistake_stops_the_worker_with_its_cause(make_site):
    with pytest.raises(PolicyError, match="'hold'"):
        RetryPolicy(ordered={"on_give_up": "hodl"})
    with make_site("memory://", retrykit={"TASKS": {"hook": {"ordered": "custmer"}}}) as site:

        @site.app.task(name="hook", shared=False, lazy=False)
        def hook(customer):
            pass

        assert "Did you mean 'customer'?" in str(problems(site.app)[0])
    with make_site("redis", None, retrykit={"TASKS": {"ordered": {"ordered": True}}}) as site:
        assert "needs 'django_retrykit'" in str(problems(site.app)[0])
