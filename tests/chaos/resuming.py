"""The jobs of a chaos run that have steps and a loop, and are ordered by customer. Those that give up are requeued."""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

from django.apps import apps
from django.db import connection
from kombu.exceptions import OperationalError
from redis import RedisError

from tests.support import ledger

TASK, INVOICES = "chaos.checkout", "chaos_invoices"
POLICY = {"max_attempts": 2, "backoff": 0.3, "ordered": "customer"}
ITEMS, _JOBS_OF_A_CUSTOMER = 5, 4


class Checkouts:
    def __init__(self, site, seed):
        self.site, self.seed, self._tried, self.sent = site, seed, 0, set()
        with connection.cursor() as cursor:
            cursor.execute(f"CREATE TABLE {INVOICES} (number integer)")

    def send_up_to(self, total):
        for number in range(self._tried, total):
            with suppress(OperationalError, RedisError, OSError):  # pooled connections die in a restart
                arguments = {"number": number, "seed": self.seed, "customer": number // _JOBS_OF_A_CUSTOMER}
                self.site.app.send_task(
                    TASK, kwargs=arguments, task_id=f"checkout-{number}", ignore_result=True
                )
                self.sent.add(number)
        self._tried = total

    def requeue(self):
        """As a person would who has found that each interrupted charge went through."""
        for row in _rows().filter(status="failed"):
            row.requeue(step="skip" if row.exception_type.endswith("StepInterrupted") else None)

    def _events(self):
        return ledger.read(f"{self.site.queue}.checkouts")

    def runs(self):
        return ledger.count(f"{self.site.queue}.checkouts")

    def unfinished(self):
        return self.sent - {each["number"] for each in self._events() if each["event"] == "ended"}

    def held_keys(self):
        turns = apps.get_model("django_retrykit.Turn").objects.filter(line__isnull=False)
        return set(turns.values_list("task_id", flat=True))

    def report(self):
        """Print the figures, and return what is wrong."""
        by_job = defaultdict(list)
        for position, each in enumerate(self._events()):
            by_job[each["number"]].append((each["event"], each.get("step"), position))
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT number FROM {INVOICES}")
            invoices = Counter(number for (number,) in cursor.fetchall())
        ended = self.sent - self.unfinished()
        print(f"  {len(self.sent):,} ordered jobs with steps: {_rows().count():,} of them were requeued")
        wrong = {
            "unfinished jobs with steps": self.unfinished(),
            "stuck ordered keys": self.held_keys(),
            "ran a finished step again": {job for job, events in by_job.items() if _reran_a_step(events)},
            "began a once step twice": {job for job, events in by_job.items() if _charged_twice(events)},
            "not exactly one atomic write": {job for job in ended if invoices[job] != 1},
            "skipped an item": {
                job
                for job in ended
                if {step for event, step, _ in by_job[job] if event == "item"} != set(range(ITEMS))
            },
            "out of order": _out_of_order(by_job),
        }
        for job in sorted(job for name, jobs in wrong.items() for job in jobs if isinstance(job, int))[:3]:
            print(
                f"  job {job}:",
                *(f"{event} {step or ''} ({position})" for event, step, position in by_job[job]),
            )
        return wrong


def _reran_a_step(events):
    finished = set()
    for event, step, _ in events:
        if event == "began" and step in finished:
            return True
        finished |= {step} if event == "returned" else set()
    return False


def _charged_twice(events):
    """A step that has raised an error may begin again."""
    charges = [event for event, step, _ in events if step == "charge" and event in ("began", "raised")]
    return ("began", "began") in pairwise(charges)


def _out_of_order(by_job):
    """The jobs that began before the one before them had ended."""
    ends = {
        job: min((at for event, _, at in events if event == "ended"), default=None)
        for job, events in by_job.items()
    }
    return {
        later
        for earlier, later in pairwise(sorted(by_job))
        if earlier // _JOBS_OF_A_CUSTOMER == later // _JOBS_OF_A_CUSTOMER
        and (ends[earlier] is None or by_job[later][0][2] < ends[earlier])
    }


def _rows():
    return apps.get_model("django_retrykit.FailedJob").objects.filter(task_name=TASK)
