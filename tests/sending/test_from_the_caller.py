"""The outbox, unique jobs and next steps, on real workers."""

import time
from contextlib import nullcontext

import pytest
from celery import chord, group
from django.db import transaction

from celery_retrykit import waiting_jobs
from celery_retrykit.messages.compose import compose
from tests.project import sent_tasks as sent
from tests.support import ledger, servers

pytestmark = pytest.mark.slow

TASKS = {"tasks": ["tests.project.sent_tasks"]}
DIES = (
    "import django; django.setup(); from tests.project.sent_tasks import die_after_the_commit as main; main()"
)


@pytest.fixture(scope="module", params=[("redis", "postgresql"), ("rabbitmq", "sqlite")], ids=lambda p: p[0])
def site(make_site, request):
    settings = {"OUTBOX": True, "PARK_AFTER": "1m"}
    with make_site(*request.param, retrykit=settings, subscribes=True, **TASKS) as site:
        site.worker("-P", "prefork", concurrency=2)
        yield site


def values(key):
    return [run["value"] for run in ledger.read(key)]


def test_results_are_waited_for_as_ever(site, key):
    with transaction.atomic():
        single = sent.note.apply_async((key, 1), countdown=0.5, headers={"tenant": "a"})
        several = group(sent.note.s(f"{key}g", n) for n in range(3)).delay()
        joined = chord([sent.note.s(f"{key}c", n) for n in range(3)])(sent.total.s(f"{key}t"))
    assert [each.get(30) for each in (single, several, joined)] == [1, [0, 1, 2], [0, 1, 2]]
    assert [(run["tenant"], bool(run["eta"])) for run in ledger.read(key)] == [("a", True)]


@pytest.mark.parametrize("task", ["sent.note", "sent.single"])
def test_a_sender_that_dies_after_its_commit(site, key, task):
    assert site.spawn("-c", DIES, task, key).process.wait(60) == -9, site.logs()
    site.until(lambda: ledger.read(key))


def test_a_retry_and_a_replacement_outlive_the_transaction_that_they_leave(site, key):
    assert site.ended(sent.retries_in_a_transaction.delay(key)) == "last"


def test_what_a_hook_sends_is_no_next_step(site, key):
    with servers.Redis() as other:
        sent.hooked.delay(key, other.url)
        site.until(lambda: "last" in values(key))
        assert (values(key), other.client.llen("celery")) == ([1, "last"], 1)


def test_a_chains_last_step_is_no_duplicate(site, key):
    sent.single.apply_async((key,), countdown=3600)
    assert site.ended((sent.note.si(f"{key}first") | sent.single.si(key, "ok", 7)).delay()) == 7


@pytest.mark.parametrize("task", [sent.single, sent.debounced], ids=["drop", "replace"])
def test_a_job_that_is_sent_right_after_a_revoke_runs(site, key, task):
    task.apply_async((key,), countdown=3600).revoke()
    assert site.ended(task.apply_async((key, "ok", 7), countdown=0.2)) == 7


def is_free(site, key, old):
    return site.until(lambda: sent.single.apply_async((key,), countdown=3600).id != old.id)


@pytest.mark.parametrize("step", ["ok", "fail", "discard", "ignore", "kill"])
def test_any_ending_frees_the_key(site, key, step):
    first = sent.single.delay(key, f"gate+{step}")
    site.until(lambda: ledger.read(key))
    assert sent.single.delay(key).id == first.id
    ledger.write(f"{key}.open")
    assert is_free(site, key, first)
    assert ledger.count(key) == (2 if step == "fail" else 1)


@pytest.mark.parametrize("how", ["expires", "is revoked", "is revoked while parked", "is cancelled"])
def test_a_job_that_never_runs_frees_it_too(site, key, how):
    options = {"expires": {"countdown": 1, "expires": 0.5}, "is revoked": {"countdown": 3}}
    first = sent.single.apply_async((key,), **options.get(how, {"countdown": 3600}))
    if how not in options:
        (job,) = site.until(
            lambda: [j for j in waiting_jobs() if (j.task_id, j.why) == (first.id, "scheduled")]
        )
    if how == "is cancelled":
        job.cancel()
    elif how != "expires":
        first.revoke()
    assert (is_free(site, key, first), ledger.read(key)) == (True, [])


def test_a_requeue_takes_the_key_again_and_is_never_dropped(site, key):
    first = sent.single.delay(key, "gate+fail")
    ledger.write(f"{key}.open")
    site.job(first.id)
    (ledger.folder() / f"{key}.open").unlink()
    site.job(first.id).requeue()
    assert sent.single.delay(key).id == first.id
    ledger.write(f"{key}.open")
    job, other = site.job(first.id, generation=1), sent.single.apply_async((key,), countdown=3600)
    job.requeue()
    site.row(first.id, generation=2)
    assert (ledger.count(key), sent.single.delay(key).id) == (6, other.id)


def test_a_unique_job_that_comes_due_in_a_transaction_does_not_stand_for_its_send(site, key):
    """On SQLite the job cannot begin while the transaction has the lock, so it is the run that sees the change."""
    first = sent.single.apply_async((key, "ok", "first"), countdown=0.5)
    with transaction.atomic():
        second = sent.single.delay(key, "ok", "second")
        give_up_at = time.monotonic() + 4
        site.until(lambda: site.state(first) == "SUCCESS" or time.monotonic() > give_up_at)
        ledger.write(key, value="commit")
    assert second.get(60) == values(key)[-1] != "commit"


def test_a_commit_during_a_run_gets_another_run_after_it(site, key):
    first = sent.single.delay(key, "gate", "first")
    site.until(lambda: ledger.read(key))
    with transaction.atomic():
        second = sent.single.delay(key, "ok", "second")
    site.ended(sent.note.delay(f"{key}behind"))  # the other process has had the second job by now
    assert values(key) == ["first"]
    ledger.write(f"{key}.open")
    assert (first.get(30), second.get(30), values(key)) == ("first", "second", ["first", "second"])


def test_a_send_that_is_merged_at_its_commit_gives_the_jobs_result(site, key):
    first = sent.debounced.apply_async((key,), {"value": "first"}, countdown=3600)
    with transaction.atomic():
        second = sent.debounced.apply_async((key,), {"value": "second"}, countdown=0.2)
        stored_id = second.id
    results = [first, second, site.app.AsyncResult(stored_id)]
    assert ([result.get(60) for result in results], values(key)) == (["second"] * 3, ["second"])


def test_a_debounce(site, key):
    with transaction.atomic():
        results = [sent.debounced.apply_async((key,), {"value": n}, countdown=1) for n in range(5)]
    assert (site.ended(results[0]), values(key)) == (4, [4])


def test_unique_jobs_without_django(make_site, key):
    with make_site(database=None, **TASKS) as site:
        site.worker()
        first = sent.single.delay(key)
        site.ended(first)
        assert sent.single.delay(key).id != first.id


def test_an_at_most_once_job_that_the_outbox_sends_twice_runs_once(make_site, key):
    with make_site(retrykit={"OUTBOX": True, "PROTECT": True}, **TASKS) as site:
        store = site.runtime.database.parking
        with transaction.atomic():
            result = sent.note.delay(key)
            copy = store.claim(store.keys("")[0], 0)
            store.release([copy], 0)
        site.worker()
        site.ended(result)
        store.park(copy, 0)
        site.until(lambda: not store.count())
        site.ended(sent.note.delay(f"{key}last"))
        assert ledger.count(key) == 1


def test_an_errback_is_kept_too(make_site, redis_server, key):
    with servers.Redis() as broker, make_site(broker.url, backend=redis_server.url, **TASKS) as site:
        worker = site.worker()
        sent.step.apply_async((key, "gate+fail"), link_error=sent.note.si(f"{key}errback"))
        site.until(lambda: ledger.read(key))
        broker.stop()
        ledger.write(f"{key}.open")
        worker.wait_for("raised unexpected")
        broker.start()
        site.until(lambda: ledger.read(f"{key}errback"), 60)
        assert ledger.count(key) == 1


def test_an_rpc_backend(make_site, key):
    with make_site("rabbitmq", backend="rpc://", retrykit={"OUTBOX": True}, subscribes=True, **TASKS) as site:
        worker, result = site.worker(), sent.note.delay(key, 7)
        worker.wait_for("succeeded")
        assert result.get(30) == 7


@pytest.mark.parametrize(
    "broker", ["redis", "redis and its results", "rabbitmq", "redis with no other store"]
)
def test_next_steps_outlive_the_broker(make_site, redis_server, key, broker):
    server = servers.RabbitMQ() if broker == "rabbitmq" else servers.Redis()
    with server, nullcontext(server if "results" in broker else redis_server) as results:
        database = None if "no other" in broker else "sqlite"
        options = {"backend": results.url, "retrykit": {"PROTECT": True}, **TASKS}
        with make_site(server.url, database, **options) as site:
            worker = site.worker("-P", "prefork", concurrency=5)

            def gated(name, task=sent.step, step="gate"):
                return task.si(key + name, step)

            def after(name):
                return sent.note.si(f"{key}{name}.next")

            (gated("chain") | after("chain")).delay()
            (gated("plain", sent.plain_step) | after("plain")).delay()
            gated("link").apply_async(link=after("link"))
            chord([gated("chord")])(after("chord"))
            (gated("fan") | group(sent.note.si(f"{key}member") for _ in range(2)) | after("fan")).delay()
            names = ("chain", "plain", "link", "chord", "fan")
            site.until(lambda: all(ledger.read(key + name) for name in names))
            server.stop()
            for name in names:
                ledger.write(f"{key}{name}.open")
            worker.wait_for("Cannot send a job's next step now")
            if "results" not in broker:
                site.until(lambda: worker.log().count(" succeeded in ") == len(names))
            server.start()
            site.until(lambda: all(ledger.read(f"{key}{name}.next") for name in names), 120)
            site.until(lambda: not sum(store.count() for store in site.runtime.parking))
            site.runtime.publisher.publish(compose(sent.note, "last", (f"{key}last",), {}))
            site.until(lambda: ledger.read(f"{key}last"))
            counts = {name: (ledger.count(key + name), ledger.count(f"{key}{name}.next")) for name in names}
            assert (counts, ledger.count(f"{key}member"), site.rows()) == (
                dict.fromkeys(names, (1, 1)),
                2,
                [],
            )
