import json
from itertools import accumulate

import pytest

from celery_retrykit import breakers, force_breaker, waiting_jobs
from tests.cli.test_commands import run
from tests.support import ledger, servers

pytestmark = pytest.mark.slow

INCLUDE = ["tests.project.guarded_tasks"]


class Tasks:
    """By name, since importing the module would give its tasks to the sites that have no Redis."""

    def __init__(self, site):
        self.site = site

    def __getattr__(self, name):
        return lambda *args, **options: self.site.app.send_task(name, args, **options)


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site, redis_server):
    with make_site(request.param, retrykit={"REDIS_URL": redis_server.url}, include=INCLUDE) as site:
        site.workers, site.send = [site.worker(concurrency=3) for _ in range(2)], Tasks(site)
        yield site


def calls(group):
    return [entry["job"] for entry in ledger.read(f"{group}.calls") if entry["change"] == 1]


def held(group):
    return [job for job in waiting_jobs() if group in job.why]


def test_an_outage_costs_few_calls_and_ends_by_itself(site, key):
    ledger.write(f"{key}.down")
    results = [site.send.broken(key, f"{key}{n}", ["ok"]) for n in range(60)]
    site.until(lambda: [entry["new"] for entry in ledger.read(f"{key}.changes")].count("open") >= 3)
    assert site.ended(site.send.broken(f"other{key}", key, ["ok"])) == f"done by {key}"
    assert next(status for status in breakers() if status.key == key).held >= 50
    assert len(calls(key)) <= 20
    ledger.write(f"{key}.up")
    assert all(site.ended(result).startswith("done") for result in results)
    assert sum(ledger.read(f"{key}{n}")[-1]["attempt"] for n in range(60)) == len(calls(key))
    assert [entry["new"] for entry in ledger.read(f"{key}.changes")][-2:] == ["half_open", "closed"]
    assert f"Breaker broken[{key}]: closed -> open" in "".join(worker.log() for worker in site.workers)


def test_errors_that_are_not_retried_do_not_open_it(site, key):
    for result in [site.send.broken(key, f"{key}{n}", ["giveup"]) for n in range(6)]:
        site.ended(result)
    assert ledger.read(f"{key}.changes") == []


def test_forcing_a_shared_breaker_and_the_limits_of_a_hold(site, key):
    force_breaker("broken", "open", key)
    waits, gives_up = site.send.broken(key, key, ["ok"]), site.send.impatient(key, key, ["ok"])
    expires = site.send.broken(key, key, ["ok"], expires=1.5)
    row = site.row(gives_up.id)
    assert (row.reason, row.attempts) == ("held_too_long", 0)
    assert site.row(expires.id).reason == "expired"
    assert [(job.task_id, job.why) for job in held(key)] == [(waits.id, f"breaker broken[{key}]")]
    assert "".join(worker.log() for worker in site.workers).count(f"[{waits.id}] received") == 1  # no polling
    assert [
        (b["state"], b["forced"]) for b in json.loads(run("breakers", "--json")[1]) if b["key"] == key
    ] == [("open", True)]
    assert run("breakers", "close", "brokn", "--key", key)[0] == 1
    assert run("breakers", "close", "broken", "--key", key)[0] == 0
    site.ended(waits)
    assert [entry["attempt"] for entry in ledger.read(key)] == [1]


def test_a_retry_over_budget_is_held_until_first_attempts_pay_for_it(site, key):
    result = site.send.budgeted(key, key, ["fail", "fail", "ok"])
    site.until(lambda: held(key))
    assert len(ledger.read(key)) == 2
    site.send.budgeted(key, f"{key}other", ["ok"])
    assert site.ended(result) == f"done by {key}"


def test_a_retrier_inside_a_task_draws_on_its_budget(site, key):
    site.ended(site.send.nested(key))
    assert len(ledger.read(key)) == 3


def test_concurrency_is_limited_and_first_come_first_served(site, key):
    results = []
    for number in range(8):
        results.append(site.send.two_at_once(key, f"{key}{number}", [f"gate:{key}{'a' if number else 'b'}"]))
        site.until(lambda n=number: len(calls(key)) + len(held(key)) > n)
    ledger.write(f"{key}a.open")
    site.ended(results[-1])
    ledger.write(f"{key}b.open")
    assert calls(key) == [f"{key}{number}" for number in range(8)]
    assert max(accumulate(entry["change"] for entry in ledger.read(f"{key}.calls"))) == 2


def test_a_duplicate_hands_on_the_permit_that_was_reserved_for_it(site, key):
    site.send.one_by_one(key, key, ["gate"])
    site.until(lambda: calls(key))
    for number, name in enumerate("aab", 1):
        last = site.send.one_by_one(key, key + name, ["ok"])
        site.until(lambda n=number: len(held(key)) == n)
    ledger.write(f"{key}.open")
    site.ended(last, 20)  # a reservation lasts for 30 s
    assert calls(key) == [key, f"{key}a", f"{key}b"]


def test_a_permit_is_renewed_while_its_job_runs_and_freed_when_it_dies(site, key):
    long_run = site.send.two_at_once(key, f"{key}long", [f"gate:{key}"])
    site.send.two_at_once(key, f"{key}dies", ["kill", "discard"])
    site.until(lambda: len(calls(key)) >= 2)
    for name in "ab":
        site.send.two_at_once(key, key + name, [f"gate:{key}"])
    site.until(lambda: {f"{key}a", f"{key}b"} & set(calls(key)))
    assert len({f"{key}a", f"{key}b"} & set(calls(key))) == 1
    assert held(key)
    ledger.write(f"{key}.open")
    site.ended(long_run)
    site.until(lambda: not held(key))


def test_of_the_jobs_with_one_key_one_runs(site, key):
    first = site.send.once(key, f"{key}first", ["gate"])
    site.until(lambda: calls(key))
    meanwhile = [site.send.once(key, f"{key}other", ["ok"]) for _ in range(3)]
    site.until(lambda: len(held(key)) == 3)
    ledger.write(f"{key}first.open")
    site.ended(first)
    later = site.send.once(key, f"{key}other", ["ok"])
    assert {site.ended(result) for result in [*meanwhile, later]} == {f"done by {key}first"}
    assert len(calls(key)) == 1


def test_a_failure_frees_the_key_for_retries_and_requeues(site, key):
    result = site.send.once_by_id(key, key, ["fail", "giveup", "ok"])
    site.job(result.id).requeue()
    site.row(result.id, "resolved")
    site.app.backend.forget(result.id)
    assert site.ended(site.send.once_by_id(key, key, ["ok"], task_id=result.id)) == f"done by {key}"
    assert len(calls(key)) == 3


def test_a_key_function_that_raises_leaves_a_row(site, key):
    assert site.row(site.send.bad_key(key, key, ["ok"]).id).exception_type == "builtins.ZeroDivisionError"


DURABLE = """
import django, sys
django.setup()
import tests.project.app
from django.db import transaction
from celery_retrykit import force_breaker
from tests.project.guarded_tasks import durable_once
force_breaker("tests.project.guarded_tasks.durable_once", "open", sys.argv[1] + "held")
for key in ("held", "", ""):
    with transaction.atomic():
        durable_once(sys.argv[1] + key)
"""


def test_a_durable_call_passes_the_guards_in_its_caller(site, key):
    caller = site.spawn("-c", DURABLE, key)
    assert caller.process.wait(60) == 0, caller.log()
    assert [entry["pid"] for entry in ledger.read(key)] == [caller.pid]
    site.until(lambda: held(f"{key}held"))
    assert ledger.read(f"{key}held") == []


def test_while_redis_is_down_breakers_and_budgets_stand_aside_and_the_others_wait(make_site, key):
    with servers.Redis() as redis, make_site(retrykit={"REDIS_URL": redis.url}, include=INCLUDE) as site:
        site.worker(concurrency=2)
        send = Tasks(site)
        running = send.once(f"{key}running", f"{key}running", [f"gate:{key}"])
        site.until(lambda: ledger.read(f"{key}running"))
        redis.stop()
        ledger.write(f"{key}.open")
        waiting = [task(key, f"{key}waits", ["ok"]) for task in (send.two_at_once, send.once)]
        for task in (send.broken, send.budgeted):
            assert site.ended(task(key, key, ["fail", "ok"])) == f"done by {key}"
        site.ended(running)
        assert ledger.read(f"{key}waits") == []
        redis.start()
        assert [site.ended(result) for result in waiting] == [f"done by {key}waits"] * 2
        assert [entry["attempt"] for entry in ledger.read(f"{key}waits")] == [1, 1]
        assert site.ended(send.once(f"{key}running", key, ["fail"])) == f"done by {key}running"
        assert -1 not in {redis.client.ttl(name) for name in redis.client.keys("*:guard:*")}


def test_all_guards_take_one_round_trip_before_the_body_and_one_after(site, redis_server, key):
    site.ended(site.send.all_five(key, f"{key}warm", ["ok"]))  # the script may have to be loaded
    with redis_server.client.monitor() as monitor:
        site.ended(site.send.all_five(key, key, ["ok"]))
        redis_server.client.echo(key)
        commands = list(iter(lambda: monitor.next_command()["command"], f"ECHO {key}"))
    asked = [
        command.count('"op"')
        for command in commands
        if command.startswith("EVALSHA") and '"holder"' in command
    ]
    assert asked == [5, 3]
