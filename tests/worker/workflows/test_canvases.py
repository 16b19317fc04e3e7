"""Seeded nestings of chains, groups, chords and replacements, beside what stock Celery makes of the same ones."""

import random
from collections import Counter
from itertools import count

import pytest
from celery import chain, chord, group

from celery_retrykit import waiting_jobs
from django_retrykit.models import FailedJob
from tests.support import ledger

SEEDS = range(16)


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(include=["tests.project.canvas_tasks"], conf={"result_chord_retry_interval": 0.1}) as site:
        site.worker(concurrency=2)
        yield site


def shape(rng, depth, names):
    """A step, or (how, parts). A group is always followed by a step, so that the whole has one result."""
    how = rng.choice(["step", "chain", "chord", "group", "replace"][depth == 3 :] if depth else ["step"])
    if how == "step":
        return {"name": f"s{next(names)}", "kind": rng.choice(["ok", "ok", "flaky", "recovers"])}
    parts = [shape(rng, depth - 1, names) for _ in range(1 if how == "replace" else 2)]
    return how, [*parts, shape(rng, 0, names)]


def steps(tree):
    if isinstance(tree, dict):
        return [tree]
    how, parts = tree
    return [step for part in (parts[:-1] if how == "replace" else parts) for step in steps(part)]


def build(site, tree, task, run, serializer):
    if isinstance(tree, dict):
        return site.app.signature(f"canvas.{task}", kwargs={"run": run, **tree}, serializer=serializer)
    how, parts = tree
    *first, last = (build(site, part, task, run, serializer) for part in parts)
    if how == "replace":
        last.kwargs.update(kind="replaces", replacement=first[0])
        return last
    return (
        chain(*first, last)
        if how == "chain"
        else chord(first, last)
        if how == "chord"
        else group(first) | last
    )


class Case:
    def __init__(self, site, key, seed, kind=None):
        rng = random.Random(seed)
        self.site, self.key, self.tree = site, key, shape(rng, 3, count())
        self.serializer = rng.choice(["json", "pickle"])
        self.step = rng.choice(steps(self.tree))
        self.step["kind"] = kind or self.step["kind"]

    def start(self, task, run):
        return build(self.site, self.tree, task, self.key + run, self.serializer).delay()

    def ran(self, run):
        return Counter(entry["name"] for entry in ledger.read(self.key + run))

    def expected(self):
        """Stock Celery's result when nothing fails, and the steps that ran for it."""
        ledger.write(f"{self.key}stock.mended")
        return self.site.ended(self.start("stock", "stock")), self.ran("stock")

    def row(self):
        FailedJob.objects.all().delete()
        return lambda: self.site.until(lambda: FailedJob.objects.filter(status="failed").first())


@pytest.mark.parametrize("seed", SEEDS)
def test_retries_and_recovery_change_no_result(site, key, seed):
    case = Case(site, key, seed)
    assert (site.ended(case.start("ours", "ours")), case.ran("ours")) == case.expected()


@pytest.mark.parametrize("seed", SEEDS)
def test_giving_up_ends_as_a_failure_does(site, key, seed):
    case = Case(site, key, seed, "fails")
    row = case.row()
    stock, ours = case.start("stock", "stock"), case.start("ours", "ours")
    assert row().exception_message == case.step["name"]
    site.ended(ours)
    assert site.state(ours) == "FAILURE"
    site.until(lambda: case.ran("ours") == case.ran("stock"))
    if site.state(stock) != "PENDING":  # where stock Celery has an answer
        assert type(site.ended(ours)) is type(site.ended(stock))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_requeue_completes_what_was_held(site, key, seed):
    case = Case(site, key, seed, "fails")
    row = case.row()
    result = case.start("holding", "ours")
    job = row()
    site.ended(site.app.AsyncResult(job.task_id))
    ledger.write(f"{key}ours.mended")
    job.requeue()
    site.until(lambda: site.state(result) == "SUCCESS")
    assert (site.ended(result), case.ran("ours")) == case.expected()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("how", ["discard", "revoke"])
def test_a_discard_or_a_revoke_ends_the_whole(site, key, seed, how):
    case = Case(site, key, seed, "fails" if how == "discard" else "parks")
    row = case.row()
    result = case.start("holding", "ours")
    if how == "discard":
        row().discard()
    else:
        site.app.control.revoke(site.until(lambda: list(waiting_jobs()))[0].task_id)
    site.ended(result)
    assert site.state(result) != "SUCCESS"
    assert case.step["name"] not in case.ran("ours")
    assert set(case.ran("ours").values()) <= {1}
