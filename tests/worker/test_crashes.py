"""Jobs that kill their process, run too long, expire, or have no task."""

import signal

import pytest
from celery import chord
from celery.exceptions import ChordError

from celery_retrykit import waiting_jobs
from tests.project import tasks
from tests.support import ledger

QUICK_RETURN = {"broker_transport_options": {"visibility_timeout": 2}}


@pytest.fixture(scope="module", params=["redis", "rabbitmq", "quorum"])
def site(request, make_site):
    with make_site(request.param, conf={"accept_content": ["json"]}) as site:
        site.main = site.worker()
        yield site
        assert site.main.alive()


@pytest.mark.parametrize(
    ("task", "step", "error"),
    [
        (tasks.crashy, "kill", "WorkerLostError"),
        (tasks.crashy, "exit", "WorkerLostError"),
        (tasks.limited, "sleep:30", "TimeLimitExceeded"),
    ],
    ids=["killed child", "exit", "hard limit"],
)
def test_crashes_are_counted(site, key, task, step, error):
    result = task.apply_async((key, [step]), link_error=tasks.errback.s(key))
    row = site.row(result.id, timeout=60)
    assert (row.reason, row.attempts, row.exception_type) == ("crashed", 3, f"billiard.exceptions.{error}")
    assert [event["wait"] is not None for event in row.history[:3]] == [True, True, False]
    assert type(site.ended(result)).__name__ == error
    site.ended(tasks.plain.delay(0))
    assert [run["attempt"] for run in ledger.read(key)] == [1, 2, 3]
    assert [entry["error"] for entry in ledger.read(f"{key}.errback")] == [error]


def test_a_job_can_succeed_after_a_crash(site, key):
    assert site.ended(tasks.crashy.delay(key, ["kill", "ok"])) == "done"


def test_recover_runs_after_crashes(site, key):
    assert site.ended(tasks.handled.delay(key, ["exit"]), 60) == "fallback"
    assert [(e["error"], e["reason"]) for e in ledger.read(f"{key}.recover")] == [
        ("WorkerLostError", "crashed")
    ]


def test_a_recover_that_kills_its_process_still_ends_in_a_row(site, key):
    assert site.row(tasks.handled.delay(key, ["giveup"], "exit").id, timeout=90).reason == "crashed"


def test_a_soft_limit_is_an_ordinary_error(site, key):
    row = site.row(tasks.soft_limited.delay(key, ["sleep:30"]).id)
    assert (row.reason, row.exception_type) == ("exhausted", "billiard.exceptions.SoftTimeLimitExceeded")


def test_memory_error(site, key):
    assert site.row(tasks.play.delay(key, ["memory"]).id).exception_type == "builtins.MemoryError"
    assert site.ended(tasks.plain.delay(1)) == 1


def test_a_rejected_message_comes_back_after_a_pause(site, key):
    site.ended(tasks.play.delay(key, ["reject", "ok"]))
    first, second = ledger.read(key)
    assert second["at"] - first["at"] >= 1


def test_expiry_before_the_next_run(site, key):
    result = tasks.play.apply_async((key, ["later:2m", "ok"]), expires=60)
    job = site.job(result.id)
    assert (job.reason, job.attempts) == ("expired", 1)


def test_expiry_in_the_queue_and_a_requeue_after_it(site, key):
    result = tasks.play.apply_async((key, ["ok"]), expires=-1)
    job = site.job(result.id)
    assert (job.reason, job.attempts, ledger.read(key)) == ("expired", 0, [])
    job.requeue()
    site.row(result.id, "resolved")


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (b"{not json", {"content_type": "application/json"}),
        (b"[1]", {"content_type": "application/json"}),
        (b"7", {"content_type": "application/json"}),
        ([[], {}, {}], {"serializer": "pickle"}),
        (b"x", {"content_type": "application/json", "headers": {"compression": "application/x-gzip"}}),
        ([[], {}, {}], {"headers": {"eta": "soon"}}),
    ],
    ids=["broken", "wrong shape", "a number", "not accepted", "not compressed", "bad eta"],
)
def test_undecodable_messages(site, key, body, options):
    headers = {"task": "play", "id": key, **options.get("headers", {})}
    with site.app.producer_or_acquire() as producer:
        producer.publish(body, exchange="", routing_key=site.queue, **options | {"headers": headers})
    job = site.job(key)
    assert job.reason == "undecodable"
    if isinstance(body, bytes):
        assert bytes(job.message).endswith(b"\n" + body)


@pytest.mark.parametrize("depth", [600, 100_000])
def test_arguments_that_are_nested_too_deeply_for_the_main_process(site, key, depth):
    body = b"[[%b%b], {}, {}]" % (b"[" * depth, b"]" * depth)
    with site.app.producer_or_acquire() as producer:
        options = {"content_type": "application/json", "headers": {"task": "play", "id": key}}
        producer.publish(body, exchange="", routing_key=site.queue, **options)
    healthy = [tasks.plain.delay(number) for number in range(20)]
    assert [site.ended(result) for result in healthy] == list(range(20))
    assert bytes(site.job(key).message).endswith(b"\n" + body)


def test_a_renamed_task_can_be_requeued_once_its_code_is_back(site, key):
    results = [site.app.send_task(name, (key,), queue="renamed") for name in ("late.retried", "late.plain")]
    old = site.worker(queues=["renamed"])
    jobs = [site.job(result.id) for result in results]
    assert {job.reason for job in jobs} == {"unknown_task"}
    old.stop()
    site.config["include"] = ["tests.project.late_tasks"]
    new = site.worker(queues=["renamed"])
    for job in jobs:
        job.requeue()
        site.row(job.task_id, "resolved")
    new.stop()


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_job_that_kills_the_whole_worker_is_bounded(make_site, key, broker):
    with make_site(broker, conf=QUICK_RETURN) as site:
        result = tasks.crashy.delay(key, ["killworker"])
        for _ in range(3):
            site.worker(wait=False).process.wait(60)
        site.worker()
        row = site.row(result.id)
        assert (row.reason, row.attempts, len(ledger.read(key))) == ("crashed", 3, 3)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_graceful_restarts_count_for_nothing(make_site, key, broker):
    with make_site(broker, retrykit={"TASKS": {"play": {"max_crashes": 1}}}) as site:
        result = tasks.play.apply_async((key, ["ok"]))
        for _ in range(3):  # each of these receives the job, and stops before it may run
            worker = site.worker("-P", "prefork", "--include", "tests.tweaks.never_runs")
            worker.wait_for(f"[{result.id}] received").stop()
        assert ledger.read(key) == []
        site.worker()
        assert site.ended(result) == "done"
        assert [(run["attempt"], run["route"]["redelivered"]) for run in ledger.read(key)] == [(1, True)]
        site.until(
            lambda: (
                not site.runtime.redis or not site.runtime.redis.keys(f"{site.runtime.prefix}:mark:starts:*")
            )
        )
        assert site.rows() == []


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_job_whose_giving_up_kills_the_worker_too_still_fails_its_result_and_its_chord(
    make_site, key, broker
):
    with make_site(broker, conf=QUICK_RETURN) as site:
        member = tasks.handled.s(key, ["killworker"], "killworker").set(task_id=key)
        result = chord([member], tasks.plain.s())()
        for _ in range(3):  # two runs of the body, then one of `recover`
            site.worker(wait=False).process.wait(60)
        site.worker()
        assert type(site.ended(site.app.AsyncResult(key))).__name__ == "WorkerLostError"
        assert isinstance(site.ended(result), ChordError)
        assert (site.row(key).reason, len(ledger.read(key)), len(ledger.read(f"{key}.recover"))) == (
            "crashed",
            2,
            1,
        )


def test_a_crash_on_a_child_that_once_survived_a_terminate_is_no_revoke(site, key):
    revoked = tasks.play.delay(f"{key}revoked", ["gate"])
    site.until(lambda: ledger.read(f"{key}revoked"))
    revoked.revoke(terminate=True, signal="SIGUSR1")
    site.ended(revoked)
    assert site.ended(tasks.crashy.delay(key, ["kill", "ok"])) == "done"


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_cold_shutdown_leaves_running_jobs_to_the_next_worker(make_site, key, pool):
    with make_site(conf=QUICK_RETURN) as site:
        worker, result = site.worker("-P", pool), tasks.play.delay(key, ["gate", "ok"])
        site.until(lambda: ledger.read(key))
        # Celery would wait for a job of whose start its main process has not heard yet.
        site.until(lambda: result.id in str(site.app.control.inspect(timeout=0.5).active()))
        worker.process.send_signal(signal.SIGQUIT)
        worker.process.wait(60)
        site.worker()
        site.until(lambda: site.state(result) == "SUCCESS")


def test_a_job_that_outlasts_rabbitmqs_heartbeat_does_not_run_for_ever(make_site, key):
    with make_site("rabbitmq", conf={"broker_heartbeat": 1}) as site:
        worker, result = site.worker("-P", "solo"), tasks.play.delay(key, ["sleep:5"])
        site.until(lambda: worker.log().count(f"[{result.id}] received") == 3, 90)
        site.ended(tasks.plain.delay(0))
        assert len(ledger.read(key)) == 2


@pytest.mark.parametrize("pool", ["solo", "threads", "gevent"])
def test_other_pools(make_site, key, pool):
    with make_site() as site:
        worker = site.worker("-P", pool, concurrency=2)
        scripts = {
            "retried": ["fail", "ok"],
            "parked": ["later:1h", "ok"],
            "failed": ["fail"],
            "exit": ["exit"],
        }
        results = {name: tasks.play.delay(key + name, script) for name, script in scripts.items()}
        assert site.ended(results["retried"]) == "done"
        assert site.row(results["failed"].id).reason == "exhausted"
        assert site.row(results["exit"].id).reason == "crashed"
        assert site.until(lambda: list(waiting_jobs()))[0].run_now()
        assert site.ended(results["parked"]) == "done"
        if pool == "gevent":
            assert site.row(tasks.limited.delay(key, ["sleep:30"]).id).reason == "crashed"
        worker.stop()
        assert worker.process.returncode == 0


@pytest.mark.parametrize(
    ("retrykit", "database", "complaint"),
    [
        ({"POLICIES": {"unused": {"max_atempts": 3}}}, "sqlite", "Did you mean 'max_attempts'?"),
        ({}, None, "nowhere to store its failures"),
    ],
)
def test_a_worker_refuses_to_start(make_site, retrykit, database, complaint):
    with make_site("memory://", database, retrykit=retrykit) as site:
        worker = site.worker(wait=False)
        assert worker.process.wait(60) != 0
        assert complaint in worker.log()
