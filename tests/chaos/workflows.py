"""The workflows of a chaos run. Their jobs that give up are requeued, so each must end as if nothing had failed."""

from contextlib import suppress

from celery import chord
from django.apps import apps
from kombu.exceptions import OperationalError
from redis import RedisError

from celery_retrykit import find_jobs
from tests.support import ledger

TASK = "chaos.step"
#: Each step returns its name and what it was given.
EXPECTED = ["last", ["body", [["one", ["first"]], ["inner", [["two", ["first"]], ["three", ["first"]]]]]]]


class Workflows:
    def __init__(self, site, seed):
        self.site, self.seed, self._tried, self.sent = site, seed, 0, set()

    def send_up_to(self, total):
        for number in range(self._tried, total):
            self._send(number)
        self._tried = total

    def _send(self, number):
        def step(name):
            return self.site.app.signature(TASK, kwargs={"number": number, "seed": self.seed, "name": name})

        members = [step("one"), chord([step("two"), step("three")], step("inner"))]
        with suppress(OperationalError, RedisError, OSError):  # pooled connections die in a restart
            (step("first") | chord(members, step("body")) | step("last")).delay()
            self.sent.add(number)

    def requeue(self):
        _rows().filter(status="failed").exclude(reason="never_ran").requeue()

    def _ends(self):
        return ledger.read(f"{self.site.queue}.ends")

    def unfinished(self):
        return self.sent - {end["number"] for end in self._ends()}

    def runs(self):
        return ledger.count(f"{self.site.queue}.steps")

    def report(self, struck):
        """Print the figures, and return what is wrong."""
        ends, requeued = self._ends(), _rows().filter(generation__gt=0).count()
        twice = len(ends) - len({end["number"] for end in ends})
        print(
            f"  {len(self.sent):,} workflows: {requeued:,} of their jobs were requeued; {twice} ended again"
        )
        for row in _rows().exclude(status="resolved")[:10]:
            print(f"    {row.status}, {row.reason}: {row.preview} {row.exception_message}")
        for number in sorted(self.unfinished())[:3]:
            self._tell_the_story(number, struck)
        return {
            "unfinished workflows": self.unfinished(),
            "workflows with a wrong result": {end["number"] for end in ends if end["result"] != EXPECTED},
        }

    def _tell_the_story(self, number, struck):
        runs = [each for each in ledger.read(f"{self.site.queue}.steps") if each["number"] == number]
        lines = [(each["at"], f"{each['name']} began in process {each['pid']}") for each in runs]
        lines += [(fault.began, f"{fault.name}, for {fault.ended - fault.began:.1f} s") for fault in struck]
        print(f"  workflow {number}:", *(f"    {at:8.1f} s  {what}" for at, what in sorted(lines)), sep="\n")
        for job in find_jobs(TASK, arguments={"number": number}):
            print(f"    {job.state}: {job.preview[-40:]}: {', '.join(event.what for event in job.story)}")


def _rows():
    return apps.get_model("django_retrykit.FailedJob").objects.filter(task_name=TASK)
