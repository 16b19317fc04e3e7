"""The same plain tasks on a stock worker and on a protected one: equal runs, hooks, signals, states and results."""

import json
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.project import generated_tasks
from tests.support import ledger, servers

SEEDS = range(generated_tasks.COUNT)


def send_all(site):
    site.worker(concurrency=2)
    for seed in SEEDS:
        arguments, errback = (
            (generated_tasks.case(seed)[1], list(range(9))),
            site.app.signature("generated.errback"),
        )
        site.app.send_task(
            f"generated.{seed}", arguments, task_id=f"{site.queue}{seed}", link_error=errback, priority=3
        )


def is_idle(site, redis):
    is_empty = not redis.client.keys(f"{site.queue}*")
    busy = site.app.control.inspect(limit=1).active() or {"": [1]}
    return is_empty and not any(busy.values()) and not redis.client.hlen("unacked")


def story(site, seed):
    entries = [e for suffix in ("", "again") for e in ledger.read(f"{site.queue}{seed}{suffix}")]
    if (
        "expire" in generated_tasks.case(seed)[1]
    ):  # Celery does not signal a message that has expired as it comes
        entries = [entry for entry in entries if entry["event"] != "task_received"]
    events = Counter(json.dumps({k: v for k, v in e.items() if k not in ("at", "pid")}) for e in entries)
    meta = site.app.backend.get_task_meta(f"{site.queue}{seed}", cache=False)
    is_error = isinstance(meta["result"], Exception)
    result = type(meta["result"]) if is_error else meta["status"] == "SUCCESS" and meta["result"]
    return events, meta["status"], result


@pytest.fixture(scope="module")
def stories(make_site):
    """For each seed, the stock worker's story, the protected worker's, and the reasons of its rows."""
    told = []
    for database, settings in ((None, {}), ("sqlite", {"PROTECT": True, "PARK_AFTER": "300ms"})):
        with ExitStack() as stack:
            redis = stack.enter_context(servers.Redis())
            options = {"backend": redis.url, "retrykit": settings, "tasks": ["tests.project.generated_tasks"]}
            site = stack.enter_context(make_site(redis.url, database, **options))
            send_all(site)
            for _ in range(3):
                site.until(lambda s=site, r=redis: is_idle(s, r) and not s.runtime.parking[0].count(), 90)
            told.append([story(site, seed) for seed in SEEDS])
            rows = [[row.reason for row in site.rows(f"{site.queue}{seed}")] for seed in SEEDS]
    return list(zip(*told, rows, strict=True))


def happened(events, name):
    return [entry for entry in map(json.loads, events) if entry["event"] == name]


@pytest.mark.parametrize("seed", SEEDS)
def test_all_that_a_task_can_see_is_the_same(stories, seed):
    stock, ours, _ = stories[seed]
    assert happened(stock[0], "run")
    assert ours[0] == stock[0]
    if generated_tasks.case(seed)[1][-1] not in ("no throw", "twice"):  # Celery races the retry for the state
        assert ours[1:] == stock[1:]


@pytest.mark.parametrize("seed", SEEDS)
def test_what_stock_loses_has_one_row(stories, seed):
    (events, *_), _, rows = stories[seed]
    options, _ = generated_tasks.case(seed)
    errors = {entry["error"] for entry in happened(events, "errback")}
    is_expected = "throws" in options and errors == {repr(KeyError)}
    is_rejected = any(entry["state"] == "REJECTED" for entry in happened(events, "task_postrun"))
    assert len(rows) == bool((errors and not is_expected) or is_rejected or happened(events, "task_revoked"))


def test_the_spread_reaches_every_ending(stories):
    reasons = {reason for *_, rows in stories for reason in rows}
    assert reasons == {"exhausted", "not_retryable", "gave_up", "crashed", "expired"}
