"""The web process and the operator of an older release. test_upgrade.py runs this with that release's source.

It uses only names that the release's manual shows. It prints each step that it has finished, and waits for the test.
"""

import io
import json
import os
import sys
from contextlib import nullcontext, redirect_stdout

import django
from django.core.management import call_command
from django.db import connection, transaction

import celery_retrykit as retrykit
from tests.project.app import SITE, app
from tests.support import ledger
from tests.support.needs import until

RUN = sys.argv[1]
HAS_0_2 = hasattr(retrykit, "pause")


def send(task, name, first="ok", group=None, **options):
    app.tasks[f"upgrade.{task}"].apply_async((first,), {"group": group}, task_id=f"{RUN}-{name}", **options)


def command(*words):
    with redirect_stdout(io.StringIO()) as output:
        app.start(["retrykit", *words, "--json"])
    return json.loads(output.getvalue())


def waiting():
    return {job.task_id.removeprefix(f"{RUN}-"): job for job in retrykit.waiting_jobs()}


def wait_for(step):
    until(lambda: ledger.count(f"{RUN}.{step}"), 200)


def with_a_worker():
    """Leave rows, parked jobs, and jobs that are held by each guard and by a pause."""
    for guard in ("concurrency", "idempotency"):
        send(guard, f"blocks-{guard}", "block", "same", queue=f"{SITE['queue']}.blockers")
        until(lambda guard=guard: ledger.count(f"{RUN}-blocks-{guard}"), 60)
    retrykit.force_breaker("upgrade.breaker", "open")
    send("plain", "row", "give up", "findable")
    for number in range(8):
        send("plain", f"batch{number}", "give up")
    expected = {"retry": "retry", "due": "retry", "snooze": "snooze", "budget": "budget"}
    send("plain", "retry", "fail")
    send("plain", "due", "fail")
    send("plain", "snooze", "snooze")
    send("budget", "budget", "fail")
    send("plain", "revoked", "fail")
    until(lambda: "revoked" in waiting(), 60)
    app.control.revoke(f"{RUN}-revoked")
    held = {"breaker": 2, "concurrency": 2, "idempotency": 1}
    if HAS_0_2:
        send("plain", "erased", "give up", "private")
        (row,) = until(lambda: [row for row in command("list") if row["task_id"] == f"{RUN}-erased"], 60)
        ledger.write(f"{RUN}.erased", job_id=row["job_id"])
        retrykit.erase(group="private")
        send("rate", "first-of-rate")
        until(lambda: ledger.count(f"{RUN}-first-of-rate"), 60)
        send("plain", "scheduled", countdown=3600)
        send("unique", "unique", group="once", countdown=3600)
        held |= {"rate": 2, "paused": 2}
        expected |= {"scheduled": "scheduled", "unique": "scheduled"}
    for task, count in held.items():
        for number in range(count):
            send(task, f"{task}{number}", group="same")
            expected[f"{task}{number}"] = "pause" if task == "paused" else task

    def reasons():
        return {name: job.why.split()[0].rstrip(":") for name, job in waiting().items()}

    until(lambda: reasons() == expected and len(command("list")) == 9, 60, reasons)


def with_only_a_dispatcher():
    """A batch sends its first jobs, and waits to hear of them."""
    command("requeue", *(f"{RUN}-batch{number}" for number in range(8)), "--rate", "100")
    until(lambda: command("batches")[0]["sent"], 60)


def with_no_worker():
    """Leave a job that is due, jobs on the broker, and one whose sender died right after its commit."""
    assert waiting()["due"].run_now()
    send("plain", "queued")
    if HAS_0_2:
        send("unique", "unique-queued", group="queued")
    if HAS_0_2 and SITE["database"]:
        connection.close()
        if os.fork() == 0:
            with transaction.atomic():
                transaction.on_commit(lambda: os._exit(0))
                send("plain", "unsent")
        assert os.wait()[1] == 0


def after_the_migration():
    """A web process of the old release goes on sending until it is replaced."""
    with transaction.atomic() if SITE["database"] else nullcontext():
        send("plain", "late")
        if HAS_0_2:
            send("unique", "unique-late", group="late", countdown=3600)


if __name__ == "__main__":
    if SITE["database"]:
        django.setup()
        call_command("migrate", verbosity=0, skip_checks=True)
    app.loader.import_default_modules()
    if HAS_0_2:
        retrykit.pause("upgrade.paused")
        retrykit.override_policy("upgrade.rate", {"rate": "1/h"})
    print("finished: the tables")
    for step in (with_a_worker, with_only_a_dispatcher, with_no_worker, after_the_migration):
        wait_for(step.__name__)
        step()
        print(f"finished: {step.__name__}")
