"""A seeded workflow in which many steps go wrong, and the person who mends it.

`python -m tests.support.canvases SEED...` runs some against the workers of the site in its environment.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, zip_longest
from uuid import uuid4

from celery import chain, chord, group
from django.db import connections

from celery_retrykit import waiting_jobs
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import RowFilter
from tests.support import ledger
from tests.support.needs import until

KINDS = ["ok"] * 4 + ["fails"] * 3 + ["flaky", "recovers", "parks", "crashes"]


class Workflow:
    def __init__(self, app, seed, has_nested_results=True):
        self.app, self.rng, self.key, self.names = app, random.Random(seed), uuid4().hex, count()
        self.shapes = ["chain", "chord", "chord", "group", "replace", "chunks", "generator"]
        self.shapes += ["fan out"] * has_nested_results
        self.tree = ("chord", [self.shape(2), self.shape(2), self.step()])
        self.serializer = self.rng.choice(["json", "pickle"])

    def step(self, kinds=KINDS):
        kind = self.rng.choice(kinds)
        task = self.rng.choice(["ours", "ours", "holding", *["stock"] * (kind == "ok")])
        return {"name": f"s{next(self.names)}", "kind": kind, "task": task}

    def shape(self, depth):
        if not depth or self.rng.random() < 0.2:
            return self.step()
        how = self.rng.choice(self.shapes)
        if how == "chunks":
            return how, [*(self.step(["ok", "fails", "parks"]) for _ in range(3)), self.step()]
        if how == "fan out":
            return how, [self.step() for _ in range(5)]
        return how, [*(self.shape(depth - 1) for _ in range(1 if how == "replace" else 2)), self.step()]

    def build(self, tree, run):
        """With "stock" for the run, every step is a plain task."""
        if isinstance(tree, dict):
            task = "stock" if run == "stock" else tree["task"]
            kwargs = {"run": self.key + run, "name": tree["name"], "kind": tree["kind"]}
            return self.app.signature(f"canvas.{task}", kwargs=kwargs, serializer=self.serializer)
        how, parts = tree
        *first, last = (self.build(part, run) for part in parts)
        match how:
            case "replace":
                last.kwargs.update(kind="replaces", replacement=first[0])
                return last
            case "chunks":
                items = [(self.key + run, part["name"], part["kind"]) for part in parts[:-1]]
                task = self.app.tasks["canvas.stock_item" if run == "stock" else "canvas.item"]
                return task.chunks(items, 2).group() | last
            case "fan out":  # a member that ends in a group, so that the body gets a list inside its list
                return chord([first[0] | group(first[1:3]), first[3]], last)
            case "chain":
                return chain(*first, last)
            case "generator":
                return chord((part for part in first), last)
        return chord(first, last) if how == "chord" else group(first) | last

    def ran(self, run):
        """Each step that ran, with what it was given."""
        return sorted((entry["name"], entry["previous"]) for entry in ledger.read(self.key + run))

    def has_ended(self, run):
        return any(name == self.tree[1][-1]["name"] for name, _ in self.ran(run))

    def check(self, forget=lambda: None):
        """`forget` empties the result backend."""
        ledger.write(f"{self.key}stock.mended")
        self.build(self.tree, "stock").delay()
        until(lambda: self.has_ended("stock"), 60, lambda: f"ended under stock Celery: {self.tree}")
        result = self.build(self.tree, "ours").delay()
        runtime = get_runtime(self.app)

        def stuck():
            failed = list(runtime.failures.find(RowFilter(statuses=("failed",))))
            return [*failed, *(job for job in waiting_jobs() if job.task_name.startswith("canvas."))]

        def mend(job):
            if hasattr(job, "run_now"):
                job.run_now()
            else:
                Requeuer(runtime).requeue(job.job_id, job.generation)
            connections.close_all()

        def mend_some():
            jobs = stuck()
            self.rng.shuffle(jobs)
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(mend, jobs[: self.rng.randint(1, 3)]))
            return self.has_ended("ours")

        steps = []
        until(
            lambda: steps.append(len(self.ran("ours"))) or self.has_ended("ours") or _is_still(steps, stuck),
            60,
        )
        if not self.has_ended("ours") and self.rng.random() < 0.6:
            forget()
        if self.rng.random() < 0.3:  # some fail a second time
            mend_some()
        ledger.write(f"{self.key}ours.mended")
        until(mend_some, 40, lambda: f"ended: {self.tree}, having run {self.ran('ours')}")
        until(lambda: self.app.backend.get_task_meta(result.id, cache=False)["status"] == "SUCCESS")
        for ours, stock in zip_longest(self.ran("ours"), self.ran("stock")):
            assert ours == stock, f"{ours}\n{stock}\n{self.tree}"
        until(lambda: not any(runtime.failures.find(RowFilter(statuses=("failed", "requeued")))))


def _is_still(steps, stuck):
    """Something is stuck, and nothing has run for a moment. Were that wrong, the mending would only begin early."""
    return len(steps) > 10 and steps[-10] == steps[-1] and stuck()


if __name__ == "__main__":
    import django

    django.setup()
    from django_celery_results.models import TaskResult

    from tests.project.app import app

    app.loader.import_default_modules()
    for seed in sys.argv[1:]:
        print("Seed", seed)
        # It counts a member that ends in a group as one, and so completes such a chord early, or never.
        Workflow(app, int(seed), has_nested_results=False).check(TaskResult.objects.all().delete)
