import json
from decimal import Decimal
from io import StringIO

import pytest

from celery_retrykit import RequeueError
from celery_retrykit.testing import load_job
from tests.cli.test_commands import run
from tests.operations.privacy.conftest import EMAIL, TASKS
from tests.project import tasks
from tests.project.private_tasks import mail
from tests.support import ledger


@pytest.fixture
def path(local, key, tmp_path):
    """An export of one job."""
    mail.apply((key, "zoë@example.test"), task_id="failed")
    assert run("export", "-o", str(tmp_path / "jobs.jsonl")) == (0, "")
    return tmp_path / "jobs.jsonl"


@pytest.mark.slow
def test_a_replay_has_the_stored_job_and_changes_nothing(make_site, key, monkeypatch):
    with make_site(tasks=TASKS) as site:
        worker = site.worker()
        site.app.AsyncResult("failed").forget()  # other tests have used this id and this backend
        first = mail.s(key, EMAIL).set(task_id="failed", headers={"tenant": "acme"})
        (first | tasks.plain.s(f"{key}.next")).delay()
        before = site.row("failed")
        worker.stop()
        monkeypatch.setattr("sys.stdin", StringIO("n\n"))
        assert ("Nothing was done" in run("replay", "failed")[1], ledger.count(key)) == (True, 2)
        code, said = run("replay", "fail", "--yes")
        assert (code, f"OSError: No mailbox for {EMAIL}" in said, "private_tasks.py" in said) == (
            1,
            True,
            True,
        )
        ledger.write(f"{key}.open")
        assert run("replay", "failed", "--yes") == (0, f"mail[failed] returned '{EMAIL}'\n")
        last = ledger.read(key)[-1]
        assert (last["state"], last["attempt"], last["headers"]["tenant"]) == ({"seen": EMAIL}, 2, "acme")
        assert (site.rows(), site.state(site.app.AsyncResult("failed"))) == ([before], "FAILURE")
        assert (site.runtime.redis.llen(site.queue), ledger.count(f"{key}.next")) == (0, 0)


def test_pdb_stops_at_the_error(path, monkeypatch):
    stops = []
    monkeypatch.setattr("pdb.post_mortem", stops.append)
    run("replay", "failed", "--yes", "--pdb")
    (frame,) = stops
    while frame.tb_next:
        frame = frame.tb_next
    assert frame.tb_frame.f_locals["email"] == "zoë@example.test"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_job(path, encoding):
    job = load_job(path)
    line = json.dumps(json.loads(path.read_text()), ensure_ascii=False)
    path.write_bytes(f"{line} \r\n\r\n".encode(encoding))
    assert load_job(path) == job


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"v": 1', "not JSON"),
        (b"[]", "dictionary"),
        (b'{"v": 1}', "job_id"),
        (b'{"v": 9}', "upgrade"),
        (b'"\xeb"', "UTF-8"),
    ],
)
def test_a_damaged_line_is_named_and_nothing_runs(path, key, line, cause):
    path.write_bytes(path.read_bytes() + b"\n" + line)
    code, said = run("replay", "--file", str(path), "--yes")
    assert (code, "line 3" in said, cause in said, ledger.count(key)) == (1, True, True, 2)


def test_a_loaded_job_is_a_regression_test(path, key):
    job = load_job(path)
    with pytest.raises(OSError, match="zoë"):
        job.replay()
    assert (job.run().outcome, job.state) == ("failed", {"seen": "zoë@example.test"})
    ledger.write(f"{key}.open")
    assert job.replay() == job.run().result == "zoë@example.test"


def test_an_export_is_masked_unless_revealed_and_keeps_types(local, key, tmp_path):
    tasks.play.apply((key, ["fail:bad hunter22"]), {"password": "hunter22", "total": Decimal("0.10")})
    assert ("hunter22" in run("export")[1], run("export", "--task", "step")[0]) == (False, 1)
    (tmp_path / "jobs").write_text(run("export", "--reveal")[1])
    assert load_job(tmp_path / "jobs").kwargs == {"password": "hunter22", "total": Decimal("0.10")}
    assert "exported" in run("activity")[1]


@pytest.mark.slow
def test_a_pickle_is_opened_only_on_trust(make_site, key, tmp_path):
    with make_site() as site:
        site.worker()
        site.row(tasks.play.apply_async((key, ["giveup", "ok"], {1, 2}), serializer="pickle").id)
        path = str(tmp_path / "jobs")
        run("export", "-o", path)
        assert "--reveal" in run("replay", "--file", path, "--yes", "--trust-pickle")[1]
        run("export", "--reveal", "-o", path)
        with pytest.raises(RequeueError, match=r"line 1.*trust"):
            load_job(path)
        assert run("replay", "--file", path, "--yes", "--trust-pickle")[0] == 0
        assert ledger.read(key)[-1]["extra"] == "({1, 2},)"
