"""What every batch store does, and how a batch brakes."""

from dataclasses import replace

import pytest

from celery_retrykit.operations.requeue import pacing
from celery_retrykit.stores.batches import Batch, Reports, Share
from tests.stores.test_failures import row

NEW = Batch(id="b", status="", title="title", by="ops", created=1.0, rate=20)


@pytest.mark.parametrize("stores", ["redis", "sqlite", "postgresql", "mariadb"], indirect=True)
def test_a_batch_from_start_to_pruning(stores):
    store = stores.batches
    for job_id in "xyz":
        stores.failures.save(row(job_id), b"")
    assert store.create(NEW, []) == 0
    assert store.create(pacing.restarted(NEW, 1), [(job_id, 0) for job_id in "xyz"]) == 3
    first = store.members("b", 0, 2)
    assert [member.job_id for member in first + store.members("b", first[-1].position, 2)] == ["x", "y", "z"]

    (batch,) = store.moving()
    store.count_report("b", "failed", "OSError")
    store.count_report("b", "ok", "")
    assert [store.save(replace(batch, status="paused")), store.save(batch)] == [True, False]
    batch = store.get("b")
    assert (batch.total, batch.heard, batch.last_error, store.moving()) == (
        3,
        Reports(1, 1, 0),
        "OSError",
        [],
    )

    assert store.owners([("x", 0), ("y", 1)]) == {"x": "b"}
    assert store.create(replace(NEW, id="twin"), [("x", 0)]) == store.create(NEW, [("x", 1)]) == 0
    stores.failures.save(replace(stores.failures.get("x"), generation=1, status="resolved"))
    (member, moved), *_ = store.unsettled("b", 0)[0]
    store.settle("b", {member.position: ("failed", "OSError")})
    assert (moved.job_id, sorted(store.shares("b"))) == (
        "x",
        [Share("", "", 2), Share("failed", "OSError", 1)],
    )
    store.prune(before=2)
    assert store.latest(5) == [batch]
    store.save(replace(batch, status="done"))
    store.prune(before=2)
    assert (store.get("b"), store.latest(5), store.members("b", 0, 9)) == (None, [], [])


def simulate(answer, seconds):
    """Run a batch against a partner that answers at once. Returns it, and the times at which it sent."""
    batch, now, sent = pacing.restarted(NEW, 0), 1.0, []
    while now < seconds and batch.status != "paused":
        batch, count = pacing.plan(batch, now)
        for _ in range(count):
            sent.append(now)
            if outcome := answer(now, sent):
                batch = replace(
                    batch, heard=batch.heard._replace(**{outcome: getattr(batch.heard, outcome) + 1})
                )
        batch = replace(batch, sent=len(sent))
        now += count / batch.pace if count else 0.2
    return batch, sent


def test_it_keeps_its_rate():
    batch, sent = simulate(lambda *_: "ok", 11)
    assert (batch.status, len(sent)) == ("running", pytest.approx(200, abs=4))


@pytest.mark.parametrize("outcome", ["failed", "throttled", None])
def test_it_spends_five_jobs_on_a_cause_that_is_still_there_or_on_silence(outcome):
    batch, sent = simulate(lambda *_: outcome, 400)
    assert (batch.status, len(sent)) == ("paused", 5)


def test_it_pauses_when_failures_return_but_not_for_a_few():
    batch, sent = simulate(lambda now, sent: "ok" if len(sent) <= 100 else "failed", 60)
    assert (batch.status, len(sent) <= 120) == ("paused", True)
    assert simulate(lambda now, sent: "ok" if len(sent) % 5 else "failed", 60)[0].status == "running"


def test_it_finds_the_rate_that_the_partner_takes():
    batch, sent = simulate(
        lambda now, sent: "throttled" if len(sent) > 8 and now - sent[-9] < 1 else "ok", 121
    )
    assert batch.heard.throttled < 0.1 * len(sent)
    assert len(sent) > 0.5 * 8 * 120


def test_it_does_not_run_ahead_of_workers_that_have_stopped():
    batch, sent = simulate(lambda now, sent: "ok" if len(sent) <= 5 else None, 400)
    assert (batch.status, len(sent)) == ("paused", 205)


@pytest.mark.parametrize(
    ("note", "tally", "resumes"),
    [
        ("5 of the first 5", {"succeeded": 4, "failed": 1}, True),
        ("5 of the first 5", {"succeeded": 4, "out": 1}, False),
        ("5 of the first 5", {"succeeded": 2, "failed": 2, "otherwise": 1}, False),
        ("Paused by ada.", {"succeeded": 5}, False),
    ],
)
def test_it_goes_on_once_the_jobs_for_which_it_paused_have_succeeded(note, tally, resumes):
    batch, _ = simulate(lambda *_: "failed", 10)
    assert pacing.was_too_hasty(replace(batch, note=note, tally=tally)) == resumes


def test_earlier_failures_do_not_keep_it_paused_but_a_failed_trial_does():
    batch, sent = simulate(lambda now, sent: "ok" if len(sent) % 10 and len(sent) <= 200 else "failed", 60)
    tally = {"succeeded": len(sent) - 20, "failed": 20}
    assert pacing.was_too_hasty(replace(batch, tally=tally))
    trial = pacing.restarted(batch, 60)
    trial, _ = pacing.plan(replace(trial, heard=trial.heard._replace(failed=trial.heard.failed + 5)), 61)
    assert (trial.status, pacing.was_too_hasty(replace(trial, tally=tally | {"failed": 25}))) == (
        "paused",
        False,
    )
