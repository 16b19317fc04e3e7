"""What every failure store does."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from celery_retrykit.stores.failures import Row, RowFilter
from tests.support.threads import at_once

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def row(job_id, **fields):
    texts = dict.fromkeys(("queue", "exception_message", "traceback", "fingerprint"), "text")
    defaults = {"task_id": f"id-{job_id}", "task_name": "shop.pay", "status": "failed", "reason": "exhausted"}
    defaults |= {
        "attempts": 3,
        "exception_type": "OSError",
        "failed_at": NOON,
        "changed_at": NOON,
        "history": [{"event": "é"}],
    }
    return Row(job_id=job_id, **texts | defaults | fields)


def test_a_row_comes_back_whole_and_changes_only_from_its_revision(stores):
    store, message = stores.failures, bytes(range(256)) * 4096
    assert store.get("a") is None
    assert store.save(row("a"), message)
    assert not store.save(row("a", attempts=9), b"other")
    saved = store.get("a")
    assert (saved, store.message("a")) == (row("a", revision=1), message)
    assert sorted(at_once(4, lambda: store.save(replace(saved, status="requeued")))) == [False] * 3 + [True]
    assert (store.get("a").status, store.message("a")) == ("requeued", message)
    assert store.save(store.get("a"), b"shorter")
    assert store.message("a") == b"shorter"
    assert not store.save(row("gone", revision=3))


def test_find(stores):
    store = stores.failures
    store.save(row("old", failed_at=NOON - timedelta(days=1), exception_type="requests.HTTPError"), b"")
    store.save(row("new", failed_at=NOON + timedelta(days=1), task_name="mail.send", status="resolved"), b"")
    store.save(row("mid", exception_message="100% Überlastet"), b"")

    def found(**conditions):
        return [row.job_id for row in store.find(RowFilter(**conditions))]

    assert found() == ["new", "mid", "old"]
    assert found(ids=("id-old", "new")) == ["new", "old"]
    assert found(task="shop.*") == found(task="*.pay") == found(statuses=("failed",)) == ["mid", "old"]
    assert found(task="shop") == []
    assert found(error="httperror") == found(failed_before=NOON) == ["old"]
    assert (
        found(error="%") == found(error="überlastet") == found(failed_after=NOON, task="shop.pay") == ["mid"]
    )


def test_find_yields_each_row_once_while_they_change(stores):
    store = stores.failures
    for number in range(520):
        store.save(row(str(number)), b"")
    assert (
        sum(store.save(replace(r, status="discarded")) for r in store.find(RowFilter(statuses=("failed",))))
        == 520
    )


def test_unsent(stores):
    store = stores.failures
    for job_id, send_at in (("due", 10.0), ("leased", 99.0), ("sent", None)):
        store.save(row(job_id, send_at=send_at), b"")
    assert store.unsent(50, 9) == ["due"]
    store.save(replace(store.get("due"), send_at=None))
    assert store.unsent(50, 9) == []


def test_prune(stores):
    store, later = stores.failures, NOON + timedelta(days=1)
    for job_id in "abc":
        store.save(row(job_id, status="resolved"), bytes(600_000))
    store.save(row("failed"), b"")
    store.save(row("young", status="resolved", changed_at=later), b"")
    store.save(row("owed", status="resolved", send_at=1.0), b"")
    assert [store.prune("resolved", later, 2) for _ in range(3)] == [2, 1, 0]
    assert sorted(row.job_id for row in store.find(RowFilter())) == ["failed", "owed", "young"]
