"""The stores of progress and turns, and two copies of one job on them."""

import time

import pytest
from django.contrib.auth.models import Group

from celery_retrykit import RetryTask, current_context
from celery_retrykit.capture import ErrorText
from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.outcomes import Duplicate, LeftToCelery, Retrying, Succeeded
from celery_retrykit.execution.run import Run
from celery_retrykit.jobs import progress, resuming_upkeep
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.header import HEADER, Header, first_header
from celery_retrykit.messages.work import Report, ResultToReport
from celery_retrykit.stores.progress import Entry, Kind, UnreadableProgress
from celery_retrykit.stores.turns import NewTurn


@pytest.fixture(params=["redis", "sqlite", "postgresql", "mariadb"])
def site(request, make_site):
    with make_site(*(("redis", None) if request.param == "redis" else ("memory://", request.param))) as site:
        yield site


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def turns(request, make_site):
    with make_site("memory://", request.param) as site:
        yield site.runtime.database.turns


def step(name, run, **fields):
    return Entry(kind=Kind.DONE, name=name, run=run, **fields)


def test_a_write_is_refused_once_a_later_run_has_written_or_the_job_has_ended(site):
    store = site.runtime.progress
    assert (store.put("k", step("a", 1), None), store.put("k", step("a", 2), None)) == (True, False)
    assert (store.put("k", step("a", 2, value="7"), 1), store.put("other", step("a", 1), None)) == (
        True,
        True,
    )
    assert (store.put("k", step("b", 1), None), store.put("k", step("a", 1), 2)) == (False, False)
    assert (store.read("k"), sorted(store.unfinished())) == ([step("a", 2, value="7")], ["k", "other"])
    progress.end(site.runtime, Header(job="k"))
    assert not store.put("k", step("c", 3), None)
    assert ([entry.kind for entry in store.read("k")], list(store.unfinished())) == ([Kind.END], ["other"])


def test_an_entry_of_a_later_release_is_left_alone(site):
    site.runtime.progress.put("k", step("a", 1, v=2), None)
    with pytest.raises(UnreadableProgress, match="Upgrade"):
        site.runtime.progress.read("k")


def test_the_leader_deletes_the_progress_of_a_job_that_has_left_no_trace_for_a_month(site):
    store = site.runtime.progress
    for key, days in (("old", 32), ("new", 30)):
        store.put(key, step("a", 1, job=key, task_id=key, at=time.time() - days * 86400), None)
    assert store.due(10) == []
    for key in ("old", "new"):
        store.look_again(key, -1)
    resuming_upkeep.review_progress(site.runtime, store)
    assert (list(store.unfinished()), store.due(10)) == (["new"], [])


def nothing():
    pass


class Copies:
    """Runs copies of one job as a worker's child would, so that one can run in the middle of another."""

    def __init__(self, site, has_an_id=True):
        self.runtime, self.sent = site.runtime.detached, []
        self.task = site.app.task(name="copied", base=RetryTask, shared=False)(nothing)
        self.envelope = compose(
            self.task, "id", (), {}, headers={HEADER: first_header("id")} if has_an_id else {}
        )

    def run(self, body, envelope=None, **more):
        mode = Mode(guards={}, send=self.sent.append, in_worker=True, **more)
        job = Job.of(self.runtime, self.task, envelope or self.envelope, mode)
        return Run(job).perform(lambda run: run.attempt(lambda: body(current_context())) and None)


def test_a_stale_copy_stops_at_its_next_write_and_undoes_nothing(site):
    copies, seen = Copies(site), []

    def newer(context):
        for item in context.each("rows", range(9)):
            if item == 5:
                raise OSError

    def stale(context):
        for item in context.each("rows", range(9)):
            seen.append(item)
            if item == 1:
                assert isinstance(copies.run(newer), Retrying)
            context.save()

    outcome = copies.run(stale)
    assert (type(outcome), type(outcome.signal), seen) == (LeftToCelery, Duplicate, [0, 1])
    (loop,) = progress.entries_of(site.runtime, copies.envelope.header())
    assert (loop.done, len(copies.sent)) == (5, 1)


def test_a_copy_that_comes_after_the_end_runs_no_step(site):
    copies, calls = Copies(site), []
    outcomes = [copies.run(lambda context: context.step("a", lambda: calls.append(1))) for _ in range(2)]
    assert (list(map(type, outcomes)), calls) == ([Succeeded, LeftToCelery], [1])


def test_a_report_that_comes_after_the_row_leaves_the_progress(site):
    copies = Copies(site)
    copies.run(lambda context: context.step("a", int) or 1 / 0)
    retry = copies.sent[0].envelope
    work = ResultToReport(report=Report(error=ErrorText("OSError", "boom")))
    copies.run(pytest.fail, retry.with_headers(retry.header().but(work=work)))
    assert len(progress.entries_of(site.runtime, retry.header())) == 1


def test_a_plain_tasks_id_can_be_used_again(site):
    copies, calls = Copies(site, has_an_id=False), []
    for is_redelivered in (False, True, False):
        copies.run(lambda context: context.step("a", lambda: calls.append(1)), is_redelivered=is_redelivered)
    assert calls == [1, 1]


@pytest.mark.parametrize("database", ["postgresql", "mariadb"])
@pytest.mark.parametrize("newer_ends", [False, True])
def test_an_atomic_step_of_a_stale_copy_is_rolled_back(make_site, database, newer_ends):
    with make_site("memory://", database) as site:
        copies = Copies(site)

        def newer(context):
            context.step("a", lambda: Group.objects.create(name="newer").pk, atomic=True)
            if not newer_ends:
                raise OSError

        def stale(context):
            context.step("before", int)
            copies.run(newer)
            context.step("a", lambda: Group.objects.create(name="stale").pk, atomic=True)

        assert isinstance(copies.run(stale), LeftToCelery)
        assert list(Group.objects.values_list("name", flat=True)) == ["newer"]


def test_a_result_that_cannot_be_stored_travels_in_the_message(site, monkeypatch):
    copies, calls = Copies(site), []
    store = copies.runtime.progress

    def down(*_):
        raise ConnectionError

    def charge():
        calls.append("charge")
        monkeypatch.setattr(store, "put", down)
        return "ch_1"

    def body(context):
        return context.step("charge", charge, once=True), context.step("mail", lambda: calls.append("mail"))

    for _ in range(2):
        outcome = copies.run(body, copies.sent[-1].envelope if copies.sent else None)
        assert (type(outcome), outcome.next.envelope.attempt, calls) == (Retrying, 1, ["charge"])
    monkeypatch.undo()
    assert (copies.run(body, copies.sent[-1].envelope).result, calls) == (("ch_1", None), ["charge", "mail"])


def test_a_step_whose_start_was_stored_unseen_has_not_begun(site, monkeypatch):
    copies = Copies(site)
    put = copies.runtime.progress.put

    def unanswered(key, entry, replaces):
        if entry.kind == Kind.BEGUN:
            put(key, entry, replaces)
        raise ConnectionError

    monkeypatch.setattr(copies.runtime.progress, "put", unanswered)
    copies.run(lambda context: context.step("charge", pytest.fail, once=True))
    monkeypatch.undo()
    assert (
        copies.run(
            lambda context: context.step("charge", lambda: 7, once=True), copies.sent[0].envelope
        ).result
        == 7
    )


def test_a_job_that_uses_no_step_asks_the_store_nothing(site, monkeypatch):
    copies = Copies(site)
    monkeypatch.setattr(copies.runtime, "progress", object())
    assert isinstance(copies.run(lambda context: context.state.update(n=1) or 1 / 0), Retrying)
    assert copies.run(lambda context: context.state["n"], copies.sent[0].envelope).result == 1


def turn(name, line="a"):
    return NewTurn(name, line, name, name, f"{name}.")


def test_only_one_turn_of_a_line_can_begin_and_it_stays_first(turns):
    for name, line in (("1", "a"), ("2", "a"), ("1", "a"), ("3", "b")):
        turns.add(turn(name, line))
    assert (turns.first("a").id, turns.begin(turn("1")), turns.begin(turn("2"))) == ("1", True, False)
    turns.add(turn("early")._replace(place=1.0))
    assert ([line[:2] for line in turns.lines("", 10)], turns.count_ahead("2")) == ([("a", 3), ("b", 1)], 2)
    turns.note_cause("1", "cause")
    assert (turns.count_behind(["cause", "other"]), turns.count_after("1")) == ({"cause": 2}, 2)
    turns.finish(turn("1"))
    assert (turns.first("a").id, turns.get("1").line, turns.count_behind(["cause"])) == ("early", None, {})
    assert not turns.begin(turn("1"))


def test_a_committed_turn_that_has_no_place_yet_is_not_overtaken(turns):
    turns.add_uncommitted(turn("1"))
    turns.add(turn("2"))
    assert turns.first("a").id == "1"
