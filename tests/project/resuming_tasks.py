"""Tasks with steps, loops and an order. Each piece of work follows its own script, as in tasks.py."""

import asyncio
import time
from functools import partial

from celery import shared_task

from celery_retrykit import RetryTask, current_context
from tests.project.tasks import QUICK, perform
from tests.support import ledger


def work(key, name, scripts, **facts):
    """Note a run of this piece of work, and do what its script has for that run."""
    script, runs = scripts.get(str(name), ["ok"]), ledger.count(f"{key}.{name}")
    ledger.write(f"{key}.{name}")
    ledger.write(key, name=name, attempt=current_context().attempt, **facts)
    perform(key, script[min(runs, len(script) - 1)])


def ran(key):
    return [run["name"] for run in ledger.read(key)]


def checkout(key, email="", **scripts):
    context = current_context()

    def charge():
        work(key, "charge", scripts, step_key=context.step_key)
        return {"id": "ch_1", "token": "s3cret-of-the-bank"}

    def invoice():
        from django.contrib.auth.models import Group

        Group.objects.create(name=f"{key} {ledger.count(key)}")
        work(key, "invoice", scripts)

    paid = context.step("charge", charge, once=True)
    if "invoice" in scripts:
        context.step("invoice", invoice, atomic=True)
    context.step("mail", partial(work, key, "mail", scripts))
    return paid["id"]


def count_up(key, size, pause=0.0, **scripts):
    context = current_context()
    for number in context.each("rows", range(size)):
        work(key, number, scripts)
        context.state["sum"] = context.state.get("sum", 0) + number
        time.sleep(pause)
    return context.state["sum"]


steps = shared_task(name="steps", base=RetryTask, policy=QUICK)(checkout)
plain_steps = shared_task(name="plain.steps")(checkout)
late_steps = shared_task(name="plain.late_steps", acks_late=True)(checkout)
loop = shared_task(name="loop", base=RetryTask, policy=QUICK)(count_up)
plain_loop = shared_task(name="plain.loop")(count_up)


@shared_task(name="own_loop", base=RetryTask, policy=QUICK)
def own_loop(key, size, **scripts):
    context = current_context()
    for number in range(context.state.get("next", 0), size):
        work(key, number, scripts, is_stopping=context.is_stopping)
        context.state["next"] = number + 1
        context.save()
    return context.state["next"]


@shared_task(name="async_steps", base=RetryTask, policy=QUICK)
async def async_steps(key, **scripts):
    async def ask(name):
        await asyncio.sleep(0)
        work(key, name, scripts, step_key=current_context().step_key)
        return name

    async with asyncio.TaskGroup() as group:
        first = [group.create_task(current_context().astep(name, partial(ask, name))) for name in "ab"]
    return [
        *(each.result() for each in first),
        await current_context().astep("c", partial(ask, "c"), once=True),
    ]


def deliver(key, number, customer="a", **scripts):
    work(key, number, scripts, customer=customer)
    ledger.write(f"{key}.ends", name=number, customer=customer)
    return number


def line_of(key, number, customer="a", **scripts):
    return f"{key} {customer}"


#: For TASKS. Other sites have these tasks too, and an ordered one would not let a site without Django start.
ORDERED = {
    name: QUICK | {"ordered": f"{__name__}.line_of", **more}
    for name, more in {
        "ordered": {},
        "ordered.skip": {"ordered": {"key": f"{__name__}.line_of", "on_give_up": "skip"}},
        "ordered.by_customer": {"ordered": "customer"},
        "ordered.unique": {"unique": True},
        "ordered.limited": {},
    }.items()
}
ordered, skipping, by_customer, unique_ordered, limited = (
    shared_task(name=name, base=RetryTask)(deliver) for name in ORDERED
)


@shared_task(name="ordered.replacing", base=RetryTask, bind=True)
def replacing(self, key, number, **scripts):
    deliver(key, number, **scripts)
    if number < 100:
        raise self.replace(self.si(key, number + 100))


ORDERED["ordered.replacing"] = ORDERED["ordered"]
