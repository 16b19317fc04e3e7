"""`async def` tasks on each pool. They are sent by name, so that other tests' apps do not get them."""

import pytest

from tests.project.tasks import QUICK
from tests.support import ledger

SETTINGS = {"PROTECT": ["async.*"], "TASKS": {"async.ruled": QUICK}}


@pytest.fixture(scope="module", params=["prefork", "threads", "solo", "gevent"])
def site(request, make_site):
    with make_site(retrykit=SETTINGS, include=["tests.project.async_tasks"]) as site:
        site.pool, site.send = request.param, lambda name, *args: site.app.send_task(f"async.{name}", args)
        worker = site.worker("-P", site.pool, concurrency=3)
        yield site
        assert "never awaited" not in worker.log()


@pytest.mark.parametrize("name", ["play", "ruled", "with_options"])
def test_it_runs_and_is_retried(site, key, name):
    result = site.send(name, key, ["fail", "retry", "ok"])
    assert site.ended(result, 60) == "done"
    seen = [(run["attempt"], run["retries"], run["id"]) for run in ledger.read(key)]
    assert seen == [(n + 1, n, result.id) for n in range(3)]


def test_it_gives_up(site, key):
    row = site.row(site.send("play", key, ["fail"]).id, timeout=60)
    assert (row.reason, row.attempts, row.exception_type) == ("exhausted", 3, "builtins.OSError")
    assert "in follow" in row.traceback


def test_without_a_policy_it_gets_a_row_that_names_the_fix(site, key):
    assert "base=RetryTask" in site.row(site.send("plain", key, ["ok"]).id, timeout=60).exception_message
    assert not ledger.read(key)


def test_jobs_side_by_side_can_query(site, key):
    number = 0 if site.pool == "solo" else 3
    results = [site.send("meets", key, number) for _ in range(2)]
    site.until(lambda: ledger.count(key) == 2, 60)
    assert site.ended(site.send("queries", key), 60) == 0
    assert [site.ended(result, 60) for result in results] == [[result.id, 0] for result in results]


@pytest.mark.parametrize("site", ["prefork", "gevent"], indirect=True)
def test_time_limits(site):
    """Only the prefork pool has soft limits, and threads and solo have none at all."""
    if site.pool == "prefork":
        awaits, blocks, lets_out = (site.send("soft", how) for how in ("awaits", "blocks", "lets it out"))
        assert [site.ended(awaits, 60), site.ended(blocks, 60)] == ["cleaned up"] * 2
        assert site.row(lets_out.id, timeout=60).exception_type.endswith(".SoftTimeLimitExceeded")
    assert site.row(site.send("hard", "awaits").id, timeout=60).exception_type.endswith(".TimeLimitExceeded")
