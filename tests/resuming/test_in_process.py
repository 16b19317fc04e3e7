"""Steps and loops with no worker: under `run_task`, in eager mode and in a durable function's caller."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import current_task
from django.contrib.auth.models import Group
from django.db import transaction

from celery_retrykit import Retrier, RetryTask, Snooze, StepError, StepInterrupted, current_context, durable
from celery_retrykit.execution.resuming import resumer, sources
from celery_retrykit.testing import no_waits, run_task
from django_retrykit.models import FailedJob, ProgressEntry
from tests.project import resuming_tasks as tasks
from tests.project.resuming_tasks import ran
from tests.support import ledger


@pytest.fixture
def run(local):
    """Takes a function of the context through a job's attempts."""

    def run(body, policy=None, **options):
        policy = {"max_attempts": 3, "backoff": 1} | (policy or {})
        task = local.app.task(name=uuid4().hex, base=RetryTask, policy=policy, shared=False)

        @task
        def job(page=1):
            return body(current_context())

        return run_task(job, **options)

    return run


def failing(times):
    left = list(range(times))

    def fail():
        if left:
            raise OSError(left.pop())

    return fail


def test_a_finished_step_is_not_run_again(local, key):
    job = run_task(tasks.steps, key, mail=["fail", "snooze:1", "ok"])
    assert (job.result, ran(key)) == ("ch_1", ["charge", "mail", "mail", "mail"])
    assert job.steps == {"charge": {"id": "ch_1", "token": "s3cret-of-the-bank"}, "mail": None}


def test_the_first_run_sees_a_result_as_a_later_one_does(run):
    value, seen, fail = (Decimal("1.50"), datetime(2026, 1, 2, tzinfo=UTC), {1: b"x"}), [], failing(1)
    run(lambda context: (seen.append(context.step("a", lambda: value)), fail()))
    assert seen == [[value[0], value[1], {"1": b"x"}]] * 2


def test_a_steps_key_is_the_same_in_every_run_and_differs_between_steps_and_jobs(local, key):
    for job in (key, f"{key}2"):
        assert run_task(tasks.async_steps, job, c=["fail", "ok"]).result == ["a", "b", "c"]
    keys = [run["step_key"] for job in (key, f"{key}2") for run in ledger.read(job)]
    assert (ran(key), keys[2] == keys[3], len(set(keys))) == (["a", "b", "c", "c"], True, 6)


@pytest.mark.parametrize(
    ("death", "runs", "outcome"),
    [
        ({"die_in": "mail"}, ["charge", "invoice", "mail", "mail"], "succeeded"),
        ({"die_in": "invoice"}, ["charge", "invoice", "invoice", "mail"], "succeeded"),
        ({"die_after": ["charge", "invoice", "mail"]}, ["charge", "invoice", "mail"], "succeeded"),
        ({"die_in": "charge"}, ["charge"], "failed"),
    ],
)
def test_a_job_can_be_made_to_die_at_a_step(local, key, death, runs, outcome):
    job = run_task(tasks.steps, key, invoice=["ok"], **death)
    assert (ran(key), job.outcome, Group.objects.count()) == (runs, outcome, "invoice" in runs)
    if outcome == "failed":
        assert (type(job.error), job.reason, "'charge'" in str(job.error)) == (
            StepInterrupted,
            "crashed",
            True,
        )


@pytest.mark.parametrize(("death", "runs"), [("die_in", [0, 1, 2, 2, 3]), ("die_after", [0, 1, 2, 3])])
def test_or_at_an_item_and_its_state_goes_with_its_place(local, key, death, runs):
    job = run_task(tasks.loop, key, 4, **{death: ("rows", 2)})
    assert (ran(key), job.result, len(job.waits)) == (runs, 6, 1)


def test_a_place_that_the_job_never_comes_to_is_an_error(local, key):
    with pytest.raises(ValueError, match="without coming to 'chrage'"):
        run_task(tasks.steps, key, die_in="chrage")


def test_progress_renews_attempts_and_crashes_so_only_a_stuck_job_gives_up(local, key):
    scripts = {str(number): ["fail", "fail", "ok"] for number in range(5)}
    job = run_task(tasks.loop, key, 20, **scripts, die_after=[("rows", number) for number in range(6, 16)])
    assert (job.result, job.attempts) == (190, 21)
    stuck = run_task(tasks.loop, f"{key}2", 5, **{"3": ["fail"]})
    assert (stuck.reason, ran(f"{key}2")) == ("exhausted", [0, 1, 2, 3, 3, 3])


def test_saving_the_same_state_again_is_no_progress(run):
    def body(context):
        context.state["at"] = 1
        context.save()
        raise OSError

    assert run(body).attempts == 3


def swallowing(context):
    for _ in range(2):
        try:
            context.step("a", object)
        except BaseException:
            continue
    return "done"


def writing_in_a_transaction(context):
    with transaction.atomic():
        context.step("reads", Group.objects.count)
        context.step("writes", lambda: Group.objects.create(name="a").pk)


def paging_by_retries(context):
    list(context.each("rows", [1]))
    raise current_task.retry(kwargs={"page": 2})


def in_a_transaction(context):
    with transaction.atomic():
        list(context.each("rows", [1]))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda c: [c.step("a", int), c.step("a", int)], "'a' is used twice"),
        (lambda c: [c.step("a", int), c.each("a", [1])], "'a' is used twice"),
        (lambda c: c.step("a", object), "result of the step 'a' cannot be stored as JSON"),
        (swallowing, "cannot be stored as JSON"),
        (lambda c: c.step("a", lambda: "x" * 300_000), "the limit is 262,144"),
        (lambda c: c.step("a", 7), "Write `lambda:`"),
        (lambda c: c.step("a", lambda: asyncio.sleep(0)), "astep"),
        (lambda c: c.step(7, int), "cannot name a step"),
        (lambda c: [c.step(str(n), int) for n in range(21)], "A job can have 20 steps"),
        (lambda c: c.each("a", {1, 2}), "A set has no fixed order"),
        (lambda c: c.each("a", iter([1])), "has no fixed order"),
        (lambda c: c.each("a", Group.objects.order_by("name")), "cannot be ordered by"),
        (lambda c: c.each("a", Group.objects.all()[:5]), "sliced"),
        (lambda c: c.each("a", Group.objects.values("name")), "Add 'pk'"),
        (lambda c: list(c.each("a", lambda cursor: [1, 2])), "must return (items, next_cursor)"),
        (lambda c: list(c.each("a", lambda cursor: ([1], "p"))), "the cursor that it was given"),
        (lambda c: c.each("a", Group.objects.reverse()), "cannot be reversed"),
        (in_a_transaction, "inside a transaction"),
        (writing_in_a_transaction, "Give it atomic=True"),
        (paging_by_retries, "self.retry() has changed the arguments"),
    ],
)
def test_a_misuse_gives_a_clear_row_and_no_retry(run, monkeypatch, body, words):
    monkeypatch.setattr(resumer, "_MOST_NAMES", 20)
    job = run(body)
    assert (job.outcome, job.attempts, type(job.error)) == ("failed", 1, StepError)
    assert words in str(job.error)


def test_a_sequence_that_has_shrunk_is_not_gone_on_in(run):
    left = [1, 2, 3]

    def body(context):
        for item in context.each("unsent", list(left)):
            left.remove(item) if item == 1 else failing(1)()

    assert "It had 3 items and now has 2" in str(run(body).error)


def test_a_job_that_saves_another_state_in_each_run_still_gives_up(run):
    def body(context):
        context.state["tries"] = context.state.get("tries", 0) + 1
        context.save()
        raise OSError

    assert run(body).attempts == 102


def test_an_error_after_an_atomic_steps_commit_does_not_repeat_it(run):
    def write(fail):
        transaction.on_commit(fail)
        return Group.objects.create(name=uuid4().hex).pk

    fail = failing(1)
    job = run(lambda context: context.step("a", lambda: write(fail), once=True, atomic=True))
    assert (job.outcome, job.attempts, Group.objects.count()) == ("succeeded", 2, 1)


def test_a_deploy_can_add_and_remove_steps(run):
    calls, releases = [], iter([["a", "b"], ["new", "a", "c"]])

    def body(context):
        for name in next(releases):
            context.step(name, lambda name=name: calls.append(name))
        if len(calls) == 2:
            raise Snooze(1)

    assert (run(body).outcome, calls) == ("succeeded", ["a", "b", "new", "c"])


def test_a_step_works_inside_a_retrier_which_may_try_it_again(run):
    fail = failing(2)
    with no_waits():
        job = run(lambda _: Retrier().call(lambda: current_context().step("a", fail, once=True)))
    assert (job.attempts, job.steps) == (1, {"a": None})
    with pytest.raises(RuntimeError, match="only inside a job"):
        Retrier({"max_attempts": 1}).call(lambda: current_context().step("a", int))


def test_an_atomic_step_that_an_outer_transaction_rolls_back_runs_again(run):
    def body(context, fail):
        with transaction.atomic():
            context.step("a", lambda: Group.objects.create(name=uuid4().hex).pk, atomic=True)
            fail()

    assert run(lambda context, fail=failing(9): body(context, fail)).reason == "exhausted"  # noqa: B008
    assert run(lambda context, fail=failing(2): body(context, fail)).attempts == 3  # noqa: B008
    assert Group.objects.count() == 1


@pytest.mark.parametrize(
    ("rows", "name_of"),
    [
        (lambda: Group.objects, lambda row: row.name),
        (lambda: Group.objects.values(), lambda row: row["name"]),
        (lambda: Group.objects.values_list("name", "pk"), lambda row: row[0]),
        (lambda: Group.objects.values_list("id", flat=True), lambda pk: Group.objects.get(pk=pk).name),
    ],
)
def test_a_queryset_is_right_while_rows_come_and_go(run, monkeypatch, rows, name_of):
    monkeypatch.setattr(sources, "_FRESH_FOR", 0)
    Group.objects.bulk_create(Group(name=str(number)) for number in range(6))
    seen, fail = [], failing(1)

    def body(context):
        for row in context.each("groups", rows()):
            seen.append(name := name_of(row))
            if name == "1":
                Group.objects.filter(name__in=["0", "2"]).delete()
                Group.objects.create(name="new")
            if name == "4":
                fail()

    assert (run(body).attempts, seen) == (2, ["0", "1", "3", "4", "4", "5", "new"])


def test_pages_resume_within_a_page_and_a_finished_loop_is_skipped(run):
    pages, fetched, seen = {None: ("ab", "2"), "2": ("", "3"), "3": ("cde", None)}, [], []
    in_the_loop, after_it = failing(1), failing(1)

    def body(context):
        for item in context.each("pages", lambda cursor: fetched.append(cursor) or pages[cursor]):
            seen.append(item)
            if item == "d":
                in_the_loop()
        after_it()

    assert (run(body).attempts, "".join(seen), fetched) == (3, "abcdde", [None, "2", "3", "3"])


def test_a_loop_whose_iterator_is_kept_saves_its_place_too(run):
    seen, kept, fail = [], [], failing(1)

    def body(context):
        kept.append(items := context.each("rows", [1, 2, 3]))
        for item in items:
            seen.append(item)
            if item == 2:
                fail()

    assert (run(body).attempts, seen) == (2, [1, 2, 2, 3])


def test_an_eager_job_that_gave_up_resumes_when_it_is_requeued(make_site, key):
    with make_site("memory://", conf={"task_always_eager": True}):
        tasks.steps.delay(f"{key}2")
        assert ProgressEntry.objects.count() == 0
        tasks.steps.delay(key, mail=["giveup", "ok"])
        assert FailedJob.objects.get().requeue()
        assert (ran(key), FailedJob.objects.get().status) == (["charge", "mail", "mail"], "resolved")
        assert not any("ch_1" in entry.data for entry in ProgressEntry.objects.all())


@durable({"backoff": 1})
def pay(key):
    tasks.checkout(key, invoice=["ok"], mail=["fail", "ok"])


def test_a_durable_call_hands_its_steps_on_but_not_those_that_were_rolled_back(make_site, key):
    with make_site("memory://", conf={"task_always_eager": True}):
        pay(key)
        assert (ran(key), Group.objects.count()) == (["charge", "invoice", "mail", "invoice", "mail"], 1)
