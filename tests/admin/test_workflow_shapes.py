"""A workflow is drawn as it was written, from whichever of its jobs one looks, and however it is nested."""

import pytest
from celery import chord, group

from celery_retrykit.operations.workflows.drawing import Drawing, JobBox
from celery_retrykit.operations.workflows.members import Members, member_of
from celery_retrykit.stores.tracked_search import SummaryFilter

pytestmark = pytest.mark.slow
#: Each canvas and its drawing. A letter stands for a task, and the members of a group are sorted.
SHAPES = {
    "r | p | group(s, e) | t": "r p (e, s) t",
    "chord([s, e], t)": "(e, s) t",
    "group(s, e)": "(e, s)",
    "r | group(p | s, e)": "r (e, p s)",
    "chord([r, p], s | e) | t": "(p, r) s e t",
    "r | chord([p, s], group(e, t))": "r (p, s) (e, t)",
    "chord([r | group(p, s) | e, c], t)": "(c, r (p, s) e) t",
    "chord([c, chord([r, p], s)], t)": "((p, r) s, c) t",
    "chord([r | group(p, s), e], t)": "(e, r (p, s)) t",
    "group(r, p) | group(s, e) | t": "(p, r) (e, s) t",
    "r | replaced(p | s) | t": "r p s t",
    "chord([r, p], replaced(chord([s, e], t)))": "(p, r) (e, s) t",
    "r | group([s.clone() for _ in range(30)]) | t": "r [s 30] t",
    "r | group([s.clone() for _ in range(30)])": "r [s 30]",
    "chord([p.clone() | s.clone() for _ in range(15)], t)": "[p 15, s 15] t",
}


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(include=["tests.project.order_tasks"]) as site:
        site.worker(concurrency=2)
        yield site


def short(boxes):
    return " ".join(box.name[6] if isinstance(box, JobBox) else short_group(box) for box in boxes)


def short_group(box):
    if box.counts:
        return f"[{', '.join(f'{task[6]} {sum(states.values())}' for task, states in box.counts.items())}]"
    return f"({', '.join(sorted(map(short, box.members)))})"


@pytest.mark.parametrize("canvas", SHAPES)
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_each_job_has_the_same_drawing(site, key, canvas, serializer):
    def step(name, **more):
        return site.app.signature(f"order.{name}", kwargs={"run": key, **more}, serializer=serializer)

    def drawings():
        records = site.runtime.database.tracked_search.find(SummaryFilter())
        members = [
            member_of(site.runtime, each, None)
            for each in records
            if each.about and key in each.about.preview
        ]
        if {each.state for each in members} == {"succeeded"}:
            return {short(Drawing(Members(site.runtime, each)).boxes) for each in members}
        return None

    steps = {name[0]: step(name) for name in ("reserve", "pack", "ship", "email", "total", "charge")}
    makers = {"chord": chord, "group": group, "replaced": lambda by: step("charge", replacement=by)}
    eval(canvas, steps | makers).delay()
    try:
        site.until(lambda: drawings() == {SHAPES[canvas]})
    finally:
        print(drawings())
