"""A chord finishes, or its body has a row that says why it cannot."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from celery import chord, group
from django.db import connection, connections, transaction

from celery_retrykit import RequeueError, erase, pause, resume, waiting_jobs
from celery_retrykit.diagnosis.doctor import examine
from celery_retrykit.jobs import chords
from celery_retrykit.jobs.chord_upkeep import review_chords
from celery_retrykit.messages.canvas import STAMP, Ahead, Stamp
from celery_retrykit.messages.header import task_digest
from celery_retrykit.operations.privacy.rotation import rotate
from celery_retrykit.worker.workflows.chord_returns import Returns
from django_retrykit.models import ChordPart, ChordRecord, FailedJob
from tests.project import canvas_tasks  # noqa: F401  # the sender knows the tasks
from tests.support import ledger

INCLUDE = ["tests.project.canvas_tasks"]


@pytest.fixture(scope="module")
def site(make_site):
    conf = {"result_backend_transport_options": {"global_keyprefix": "chords"}}
    with make_site(
        database="postgresql", include=INCLUDE, conf=conf, retrykit={"ENCRYPTION_KEYS": ["k" * 32]}
    ) as site:
        site.worker(concurrency=2)
        yield site


class Steps:
    def __init__(self, site, key):
        self.site, self.key = site, key

    def __call__(self, name, kind="ok", task="ours", **more):
        kwargs = {"run": self.key, "name": name, "kind": kind, **more}
        step = self.site.app.signature(f"canvas.{task}", kwargs=kwargs)
        return step.set(task_id=self.id(name))

    def id(self, name):
        return f"{self.key}-{name}"

    def errback(self):
        return self.site.app.signature(
            "canvas.stock", kwargs={"run": self.key, "name": "errback", "kind": "ok"}
        )

    def runs(self, name):
        return [entry["previous"] for entry in ledger.read(self.key) if entry["name"] == name]

    def state(self, name):
        return self.site.state(self.site.app.AsyncResult(self.id(name)))

    def reaches(self, name, state):
        self.site.until(lambda: self.state(name) == state)

    def job(self, name, status="failed"):
        return self.site.job(self.id(name), status)

    def mend(self, *names):
        jobs = [self.job(name) for name in names]
        ledger.write(f"{self.key}.mended")
        for job in jobs:
            job.requeue()
        for name in names:
            self.job(name, "resolved")

    def progress(self, result):
        return chords.progress(self.site.runtime, result.parent.id)

    def has_results(self, result, count):
        self.site.until(lambda: (found := self.progress(result)) and found.succeeded == count)

    def run_parked(self, name):
        job = self.parked(name)
        ledger.write(f"{self.key}.mended")
        job.run_now()

    def parked(self, name):
        return self.site.until(lambda: [job for job in waiting_jobs() if job.task_id == self.id(name)])[0]

    def settle(self):
        """Wait until the worker has been through what it was sent so far."""
        for result in [self(f"last{n}{time.time()}").delay() for n in range(4)]:
            self.site.ended(result)


@pytest.fixture
def step(site, key):
    return Steps(site, key)


def empty_the_backend(site):
    client = site.app.backend.client
    client.delete("none", *client.scan_iter("chords*", 1000))


def review_now(site, result, **changes):
    store = site.runtime.chords
    if record := store.get(result.parent.id):
        store.save(replace(record, due=0, **changes))
    review_chords(site.runtime)
    return store.get(result.parent.id)


def test_a_requeue_completes_a_chord_that_has_failed(site, step):
    result = chord(
        [step("a", "fails"), step("b"), step("c", "fails")], step("body").on_error(step.errback())
    ).delay()
    assert type(site.ended(result)).__name__ == "ChordError"
    site.until(lambda: step.runs("errback"))
    assert step.progress(result) == (3, 1, 2, False, True, "")
    step.mend("a", "c")
    step.reaches("body", "SUCCESS")
    assert step.runs("body") == [[[["a"], ["b"], ["c"]]]]
    assert [len(step.runs(name)) for name in ("a", "b", "c", "errback")] == [1, 1, 1, 1]
    site.until(lambda: site.runtime.chords.count(result.parent.id) == (0, 0))
    site.until(lambda: not site.app.backend.client.keys(f"*{result.parent.id}*"))


def test_a_member_that_is_mended_in_time_fails_nothing(site, step):
    result = chord([step("a", "fails"), step("b", "parks")], step("body").on_error(step.errback())).delay()
    step.parked("b")
    step.mend("a")
    step.run_parked("b")
    assert site.ended(result) == ["body", [["a"], ["b"]]]
    assert not step.runs("errback")


def test_a_member_that_is_requeued_after_the_body_does_not_run_it_again(site, step):
    result = chord([step("a", "recovers")], step("body")).delay()
    site.ended(result)
    site.until(lambda: step.progress(result).is_sent)
    empty_the_backend(site)
    row = site.row(step.id("a"), "recovered")
    site.runtime.failures.save(replace(row, status="failed"))
    step.job("a").requeue()
    site.row(step.id("a"), "recovered", generation=1)
    step.settle()
    assert (len(step.runs("a")), len(step.runs("body"))) == (2, 1)


def test_a_chord_that_was_forgotten_still_reports_a_failure(site, step):
    result = chord([step("a", "fails"), step("b", "parks")], step("body").on_error(step.errback())).delay()
    step.parked("b")
    site.until(lambda: (found := step.progress(result)) and found.failed)
    empty_the_backend(site)
    step.run_parked("b")
    assert str(site.ended(result)) == f"Dependency {step.id('a')} raised OSError"
    assert len(site.until(lambda: step.runs("errback"))) == 1


def test_a_body_that_is_a_group_runs_after_a_failure(site, step):
    chord([step("a", "fails"), step("b")], group(step("x"), step("y"))).delay()
    step.reaches("b", "SUCCESS")
    step.reaches("a", "FAILURE")
    step.settle()
    step.mend("a")
    site.until(lambda: step.runs("x") == step.runs("y") == [[[["a"], ["b"]]]])


def test_hold_chord_holds_from_deep_inside_a_member(site, step):
    member = step("a", "fails", "holding") | group(step("b"), step("c")) | step("x")
    result = chord([member, step("d")], step("body")).delay()
    step.has_results(result, 1)
    assert step.job("a").holds_chord
    assert step.state("body") == "PENDING"
    step.mend("a")
    assert site.ended(result) == ["body", [["x", [["b", ["a"]], ["c", ["a"]]]], ["d"]]]


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
def test_the_errback_of_an_outer_chord_is_called_once(site, step):
    whole = chord([step("c"), chord([step("a"), step("f", "fails")], step("b"))], step("body"))
    whole.link_error(step.errback())
    site.ended(whole.delay())
    site.until(lambda: step.runs("errback"))
    step.mend("f")
    step.reaches("body", "SUCCESS")
    assert len(step.runs("errback")) == 1


def test_a_recovery_by_replacement_is_the_only_outcome(site, step):
    backup = site.app.signature("canvas.ours", kwargs={"run": step.key, "name": "backup", "kind": "ok"})
    first = step("a", "recovers by replacing", replacement=backup)
    result = (first | step("tail")).on_error(step.errback()).delay()
    assert site.ended(result) == ["tail", ["backup"]]
    step.job("a", "recovered")
    step.settle()
    assert not step.runs("errback")


@pytest.mark.parametrize("task", ["ours", "holding"])
def test_a_discard_gives_the_body_a_row_and_then_all_is_removed(site, step, task):
    result = chord([step("a", "fails", task), step("b", "fails", task), step("c")], step("body")).delay()
    step.job("b")
    step.job("a").discard()
    body = step.job("body")
    assert (body.reason, body.task_name) == ("never_ran", "canvas.ours")
    assert (
        body.exception_message
        == f"This step never ran. A job of canvas.{task} that it waits for was discarded."
    )
    assert step.progress(result).obstacle in body.exception_message
    with pytest.raises(RequeueError, match="cannot run without the results"):
        body.requeue()
    assert FailedJob.objects.filter(pk=body.pk).requeue() == 0
    step.mend("b")
    site.until(lambda: step.progress(result).is_reported)
    assert review_now(site, result)
    body.discard()
    site.until(lambda: review_chords(site.runtime) and step.progress(result) is None)
    assert (site.runtime.chords.count(result.parent.id), step.runs("body")) == ((0, 0), [])


def test_a_member_that_fails_with_no_row_gives_the_body_one(site, step):
    chord([step("a", "fails", "stock"), step("b")], step("body")).delay()
    assert "canvas.stock that it waits for has failed, and was not kept" in step.job("body").exception_message


def test_the_row_of_the_body_resolves_once_a_cancelled_member_is_requeued(site, step):
    result = chord([step("a", "parks"), step("b")], step("body")).delay()
    step.parked("a").cancel()
    assert "revoked or cancelled" in step.job("body").exception_message
    site.ended(result)
    ledger.write(f"{step.key}.mended")
    step.job("a", "discarded").requeue()
    step.job("body", "resolved")
    assert site.until(lambda: step.runs("body")) == [[[["a"], ["b"]]]]


def test_results_are_encrypted_rotated_and_erased(site, step):
    result = chord([step("a", "fails"), step(step.key)], step("body")).delay()
    site.ended(result)
    before = set(ChordPart.objects.values_list("data", flat=True))
    list(rotate(site.runtime))
    after = set(ChordPart.objects.values_list("data", flat=True))
    assert before.isdisjoint(after)
    assert all(text.startswith("sealed:") for text in before | after)
    site.until(lambda: erase(name=step.key, dry_run=True).tracked)
    erase(name=step.key)
    (text,) = site.runtime.chords.parts(result.parent.id, succeeded=True).values()
    assert '"task_id": "", "result": null' in site.runtime.scope.keyring.open(text)
    assert "was erased" in step.job("body").exception_message
    step.mend("a")
    step.settle()
    assert (step.runs("body"), step.job("body").reason) == ([], "never_ran")
    assert not site.app.backend.client.keys(f"*{result.parent.id}.j")


@pytest.mark.parametrize("kind", ["fails", "parks"])
def test_a_record_stays_while_a_job_is_left_and_then_says_what_is_missing(site, step, kind):
    result = chord([step("a", kind, "holding"), step("b")], step("body")).delay()
    step.has_results(result, 1)
    job = step.job("a") if kind == "fails" else step.parked("a")
    site.until(lambda: kind == "fails" or list(site.runtime.parking[0].unindexed(0)) in ([], [[]]))
    long_ago = {"idle_since": time.time() - 40 * 86400, "returned": 1}
    assert not review_now(site, result, **long_ago).obstacle
    if kind == "fails":
        job.delete()
        site.until(lambda: review_now(site, result, **long_ago).obstacle)
        assert "no job is left" in step.job("body").exception_message


def test_a_result_that_went_with_the_backend_is_soon_missed(site, step):
    result = chord([step("a", "parks"), step("b")], step("body")).delay()
    step.has_results(result, 1)
    step.parked("a")
    site.runtime.chords.clear(result.parent.id)
    empty_the_backend(site)
    step.run_parked("a")
    step.has_results(result, 1)
    site.until(lambda: review_now(site, result, idle_since=time.time() - 60, returned=1).obstacle)
    assert "are missing" in step.job("body").exception_message


def test_the_discard_of_a_pickled_job_is_found_by_the_leader(site, step):
    member = step("a", "fails").set(serializer="pickle") | step("x")
    result = chord([member, step("b")], step("body")).delay()
    site.ended(result)
    step.job("a").discard()
    site.until(lambda: review_now(site, result).obstacle)
    assert "was discarded" in step.job("body").exception_message


def test_the_discard_of_a_recovered_member_changes_nothing(site, step):
    result = chord([step("a", "recovers"), step("b", "parks")], step("body")).delay()
    assert step.job("a", "recovered").discard()
    assert site.rows(result.id) == []
    step.run_parked("b")
    site.ended(result)


def test_a_recover_that_only_ignores_has_not_recovered(step):
    step("ignored", "fails").delay()
    assert step.job("ignored").exception_message == "ignored"


def test_a_member_may_return_a_result_object(site, step):
    result = chord([step("a", "fails"), step("b", "refers")], step("body")).delay()
    site.ended(result)
    step.mend("a")
    assert site.until(lambda: step.runs("body")) == [[[["a"], [["b", None], None]]]]


def test_the_row_of_a_body_that_celery_has_sent_is_resolved(site, step):
    result = chord([step("a", "parks"), step("b")], step("body")).delay()
    step.has_results(result, 1)
    chords.block(site.runtime, site.runtime.chords.get(result.parent.id), "So it seems.")
    empty_the_backend(site)
    site.ended(step("body").delay())
    site.until(lambda: review_now(site, result).is_sent)
    step.job("body", "resolved")


def test_the_leader_copies_a_result_that_was_not_written(site, step, monkeypatch):
    result = chord([step("a", "parks"), step("b")], step("body")).delay()
    step.has_results(result, 1)
    site.runtime.chords.clear(result.parent.id)
    monkeypatch.setattr(site.runtime, "is_worker", True)
    site.until(lambda: review_now(site, result) and step.progress(result).succeeded)
    empty_the_backend(site)
    step.run_parked("a")
    assert site.ended(result) == ["body", [["a"], ["b"]]]


def test_a_group_inside_a_chord_does_not_end_it_early(site, step):
    members = [step("a") | group(step("b"), step("c")), step("d", "parks")]
    result = chord(members, step("body").on_error(step.errback())).delay()
    step.has_results(result, 2)
    step.run_parked("d")
    assert site.ended(result) == ["body", [[["b", ["a"]], ["c", ["a"]]], ["d"]]]
    assert not step.runs("errback")


def test_a_large_chord_with_a_group_inside_has_a_small_stamp(site, step):
    names = [f"m{n}" for n in range(55)]
    member = step("a", "parks") | group(step("b"), step("c"))
    result = chord([member, *map(step, names)], step("body")).delay()
    step.parked("a")
    step.has_results(result, 55)
    store = site.runtime.parking[0]
    (key,) = store.keys(task_digest(step.id("a")))
    assert b"-m54" not in site.runtime.codec.load(store.peek(key).message).body
    empty_the_backend(site)
    step.run_parked("a")
    assert site.ended(result) == ["body", [[["b", ["a"]], ["c", ["a"]]], *([name] for name in names)]]


def test_a_failed_chord_that_is_sent_again_waits_for_its_new_members(site, step):
    whole = chord([step("a", "fails"), step("b")], step("body"))
    whole.freeze()
    site.ended(whole.delay())
    ledger.write(f"{step.key}.mended")
    whole.delay()
    site.until(lambda: step.runs("body"))
    assert len(step.runs("b")) == 2


def test_a_finished_record_is_deleted(site, step):
    result = chord([step("a"), step("b")], step("body")).delay()
    site.until(lambda: (found := step.progress(result)) and found.is_sent)
    assert review_now(site, result) is None


def test_a_chord_of_plain_tasks_is_left_to_celery(site, step):
    result = chord([step("a", "fails", "stock"), step("b", task="stock")], step("body", task="stock")).delay()
    site.ended(result)
    assert (step.progress(result), site.rows(result.id)) == (None, [])


@pytest.mark.parametrize("stamp", [STAMP, "a sender without retrykit"])
def test_a_frozen_chord_can_be_sent_again(site, step, monkeypatch, stamp):
    monkeypatch.setattr("celery_retrykit.messages.canvas.STAMP", stamp)
    whole = chord([step("a"), step("b")], step("body"))
    whole.freeze()
    for times in (1, 2):
        result = whole.delay()
        site.until(lambda times=times: len(step.runs("body")) == times)
        site.until(lambda result=result: step.progress(result).is_sent)
        step.settle()


def test_a_member_from_add_to_chord_is_waited_for(site, step):
    added = step("added", "parks")
    result = chord([step("a", "adds", replacement=added), step("b")], step("body")).delay()
    step.has_results(result, 2)
    empty_the_backend(site)
    step.run_parked("added")
    assert site.ended(result) == ["body", [["a"], ["added"], ["b"]]]


def test_a_large_chord_is_completed_from_batches(site, step):
    names = [f"m{n}" for n in range(150)]
    result = chord([step("a", "fails"), *map(step, names)], step("body")).delay()
    site.ended(result, 90)
    step.has_results(result, 150)
    empty_the_backend(site)
    step.mend("a")
    assert site.until(lambda: step.runs("body")) == [[[[name] for name in ["a", *names]]]]


def test_a_backend_that_is_emptied_between_its_count_and_its_read(site, step, key):
    """Celery then finds the chord complete, with no results."""
    body = step("body").set(**{STAMP: Stamp(key, time.time(), 2).dump()})
    parts = [chords.part_of(site.runtime, n, step.id(name), "SUCCESS", [name]) for n, name in enumerate("ab")]
    Returns(site.runtime, site.app, Ahead(key, body), sender="b", unwritten=parts, results=[]).settle()
    assert site.until(lambda: step.runs("body")) == [[[["a"], ["b"]]]]


def is_held(site, result):
    def is_parked():
        return any(job.task_id == result.id for job in waiting_jobs())

    site.until(lambda: is_parked() or site.state(result) == "SUCCESS")
    return is_parked()


def test_a_sender_without_retrykit(site, step, monkeypatch):
    """Its chord has no stamp, so the workers ask the backend for the size while that still knows it."""
    monkeypatch.setattr("celery_retrykit.messages.canvas.STAMP", f"no {STAMP}")
    pause("canvas.holding")
    site.until(lambda: is_held(site, step(f"probe{time.time()}", task="holding").delay()))
    result = chord([step("a", task="holding"), step("b", task="holding")], step("body")).delay()
    site.until(lambda: (found := step.progress(result)) and found.size == 2)
    empty_the_backend(site)
    resume("canvas.holding")
    assert site.ended(result) == ["body", [["a"], ["b"]]]


def test_a_member_may_wait_for_longer_than_results_are_kept(make_site, key):
    with make_site(database=None, include=INCLUDE, conf={"result_expires": 1}) as site:
        site.worker()
        step = Steps(site, key)
        result = chord([step("a", "parks"), step("b")], step("body")).delay()
        step.has_results(result, 1)
        site.until(lambda: not site.app.backend.client.keys(f"celery-taskset-meta-{result.parent.id}*"))
        step.run_parked("a")
        assert site.until(lambda: step.runs("body")) == [[[["a"], ["b"]]]]


def test_a_chord_goes_on_while_its_table_is_locked(site, step):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"LOCK TABLE {ChordRecord._meta.db_table}")
        result = chord([step("a"), step("b")], step("body")).delay()
        site.ended(result, 60)
    site.until(lambda: (found := step.progress(result)) and found.is_sent, 60)
    step.settle()
    assert step.runs("body") == [[[["a"], ["b"]]]]


def test_a_return_outlives_its_worker_while_the_table_is_locked(site, step):
    result = chord([step("a", "fails"), step("b", "parks")], step("body").on_error(step.errback())).delay()
    step.parked("b")
    step.mend("a")
    step.has_results(result, 1)
    worker = site.processes[-1]
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"LOCK TABLE {ChordRecord._meta.db_table}")
        seen = worker.log().count(f"[{step.id('b')}] received")
        with ThreadPoolExecutor(1) as pool:  # outside this transaction
            pool.submit(lambda: (step.run_parked("b"), connections.close_all())).result()
        site.until(lambda: worker.log().count(f"[{step.id('b')}] received") > seen + 1, 60)
        worker.stop()
    site.worker(concurrency=2)
    assert site.ended(result, 90) == ["body", [["a"], ["b"]]]
    assert (len(step.runs("b")), step.runs("errback")) == (1, [])


@pytest.mark.parametrize(
    ("backend", "said"),
    [("cache+memory://", "only if the member has `hold_chord`"), ("rpc://", "cannot run a chord")],
)
def test_doctor_says_what_holds_on_another_backend(site, make_site, backend, said):
    assert not [finding for finding in examine(site.app) if "chord" in finding.problem]
    with make_site(backend=backend) as other:
        assert [finding.level for finding in examine(other.app) if said in finding.problem] == ["warning"]
