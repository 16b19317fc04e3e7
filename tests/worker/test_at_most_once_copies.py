"""A copy of a message that has begun is dropped. A message that only looks like one runs."""

import pytest

from celery_retrykit import pause, resume
from django_retrykit.models import Start
from tests.project import plain_tasks as plain
from tests.project import resending_tasks
from tests.support import ledger, servers

OPTIONS = {"retrykit": {"PROTECT": True}, "include": ["tests.project.resending_tasks"], "dead_after": 2}


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site):
    with make_site(request.param, **OPTIONS) as site:
        site.worker(concurrency=2)
        yield site


def wait_for_a_pause(site, key):
    """Pause the task, and return the first job of it that the worker holds."""
    pause("shop.*", app=site.app)

    def is_held():
        probe = plain.mail.delay(f"{key}probe", ["ok"])
        site.until(lambda: site.state(probe) == "SUCCESS" or paused(site))
        return probe if paused(site) else None

    return site.until(is_held)


def paused(site):
    return sum(store.count_held() for store in site.runtime.parking)


def test_a_retry_a_requeue_and_a_new_job_run_after_each_of_two_pauses(site, key):
    for name in (f"{key}a", f"{key}b"):
        retry = plain.retrying.delay(f"{name}retry", [f"gate:{name}+fail", "ok"])
        requeued = plain.mail.delay(f"{name}requeued", ["fail", "ok"])
        job = site.job(requeued.id)
        site.until(lambda name=name: ledger.read(f"{name}retry"))
        probe = wait_for_a_pause(site, name)
        ledger.write(f"{name}.open")
        job.requeue()
        new = plain.mail.apply_async((name, ["ok"]), countdown=0.1)
        site.until(lambda: paused(site) == 4)
        resume("shop.*", app=site.app)
        site.row(requeued.id, "resolved")
        assert [site.ended(result) for result in (retry, new, probe)] == ["done"] * 3


@pytest.mark.parametrize("how", ["retries", "signature", "replace"])
def test_a_task_that_sends_itself_again(site, key, how):
    result = resending_tasks.polite.delay(key, how)
    assert (site.ended(result), ledger.count(key), site.rows(result.id)) == ("done", 4, [])


def test_a_paused_job_that_is_sent_twice_runs_once(make_site, key):
    with make_site(**OPTIONS) as site:
        pause("shop.mail", app=site.app)
        worker, result, store = site.worker(), plain.mail.delay(key, ["ok"]), site.runtime.parking[0]
        job = store.claim(site.until(lambda: store.keys(""))[0], 600)
        worker.kill()
        resume("shop.mail", app=site.app)
        for _ in range(2):  # as when a dispatcher dies between publishing a job and removing it
            site.runtime.publisher.publish(site.runtime.codec.load(job.message))
        store.remove([job])
        site.worker()
        site.ended(plain.late.delay(f"{key}last", ["ok"]))
        assert (site.ended(result), ledger.count(key)) == ("done", 1)


def test_a_replacement_with_the_same_arguments_survives_a_kill(make_site, key):
    with make_site("rabbitmq", **OPTIONS) as site:
        result = resending_tasks.front.delay(key, ["ok"])
        plain.mail.delay(f"{key}block", ["gate"])
        worker = site.worker("-P", "prefork")
        site.until(lambda: ledger.read(f"{key}block"))
        worker.wait_for(f"shop.mail[{result.id}] received").kill()
        site.worker()
        assert (site.ended(result), ledger.count(key)) == ("done", 1)


def test_an_acknowledgement_that_a_hung_broker_never_reads(make_site, redis_server, key):
    with servers.RabbitMQ() as broker, make_site(broker.url, backend=redis_server.url, **OPTIONS) as site:
        worker = site.worker("-P", "prefork")
        plain.mail.delay(f"{key}first", ["gate"])
        result = plain.mail.delay(key, ["ok"])
        worker.wait_for(f"[{result.id}] received")
        broker.control("eval", "ok.")  # it takes a while, in which the message reaches the disk
        with broker.frozen():
            ledger.write(f"{key}first.open")
            site.ended(result)
            (beats,) = site.runtime.workers.beat("the test").keys() - {"the test"}
            first = site.runtime.workers.beat("the test")[beats]
            site.until(lambda: site.runtime.workers.beat("the test")[beats] > first + 20, 60)  # 8 s
            broker.kill()
        broker.start()
        assert site.ended(site.until(lambda: _send(f"{key}last"), 60), 90) == "done"
        assert ledger.count(key) == 1


def _send(key):
    try:
        return plain.mail.delay(key, ["ok"])
    except Exception:  # a pooled connection has died with the broker
        return None


@pytest.mark.parametrize(
    "options", [("--max-tasks-per-child", "1"), ("--autoscale", "3,1")], ids=["recycled", "autoscale"]
)
def test_a_kill_gives_rows_only_to_jobs_that_began(make_site, key, options):
    with make_site(**OPTIONS) as site:
        for _ in range(4):
            plain.mail.delay(f"{key}quick", ["ok"])
        results = [plain.mail.delay(key, [f"gate:{key}"]) for _ in range(6)]
        worker = site.worker("-P", "prefork", *options)
        site.until(lambda: ledger.count(key) == (3 if "--autoscale" in options else 1), 60)
        worker.kill()
        begun = ledger.count(key)
        ledger.write(f"{key}.open")
        site.worker()
        for result in results:
            site.ended(result)
        assert (len(site.rows()), ledger.count(key)) == (begun, 6)


def test_a_child_whose_go_ahead_comes_too_late_gives_its_job_back(make_site, key):
    with make_site(
        **OPTIONS | {"include": ["tests.project.plain_tasks", "tests.tweaks.late_go_ahead"]}
    ) as site:
        site.worker("-P", "prefork")
        assert (site.ended(plain.mail.delay(key, ["ok"])), ledger.count(key), site.rows()) == ("done", 1, [])


def test_a_mark_that_no_child_ends_is_ended_at_once(make_site, key):
    """Or a kill in the next seconds would give a crashed row to a job that has gone on, or was revoked."""
    include = ["tests.project.plain_tasks", "tests.tweaks.late_go_ahead", "tests.tweaks.never_sure"]
    with make_site("rabbitmq", **OPTIONS | {"include": include}) as site:
        site.worker("-P", "prefork")
        given_back = site.ended(plain.mail.delay(key, ["ok"]))
        terminated = plain.mail.delay(f"{key}terminated", ["gate"])
        site.until(lambda: ledger.read(f"{key}terminated"))
        terminated.revoke(terminate=True)
        site.until(lambda: site.state(terminated) == "REVOKED")
        site.until(lambda: set(Start.objects.values_list("state", flat=True)) == {"ended"})
        assert (given_back, Start.objects.count(), site.rows()) == ("done", 3, [])
