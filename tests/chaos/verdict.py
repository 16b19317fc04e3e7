"""What came of a chaos run, by a ledger that is kept apart from retrykit. A job is its number and its queue."""

from collections import Counter, defaultdict
from itertools import pairwise

from django.apps import apps
from django.db import connection

from tests.chaos import resuming
from tests.chaos.producer import FIRST_ORDER, ORDERS
from tests.chaos.workflows import TASK
from tests.support import ledger

MAX_ATTEMPTS = 4
#: A fault can take the acknowledgement of a run that began this long before it.
_REACH = 3.0
_OUTAGES = ("restart", "freeze", "fail", "reshard")


def successes(site):
    return Counter(_job(entry) for entry in ledger.read(site.queue) if entry["event"] == "succeeded")


class Progress:
    """Reads only what the ledger has gained, since a long run asks often."""

    def __init__(self, site):
        self.site, self._read, self._succeeded, self._entries = site, 0, set(), Counter()

    def accounted(self):
        self._catch_up()
        failed = _rows().filter(status="failed").values_list("task_id", "queue")
        return {(int(task_id), queue) for task_id, queue in failed} | self._succeeded

    def runs(self, with_orders):
        self._catch_up()
        return self._entries.total() if with_orders else self._entries[False]

    def _catch_up(self):
        entries, self._read = ledger.read_from(self.site.queue, self._read)
        self._succeeded.update(_job(entry) for entry in entries if entry["event"] == "succeeded")
        self._entries.update(entry["job"] >= FIRST_ORDER for entry in entries)


def _rows():
    rows = apps.get_model("django_retrykit.FailedJob").objects
    return rows.exclude(task_name__startswith="chaos.unique").exclude(task_name__in=[TASK, resuming.TASK])


def committed(site):
    """The jobs of the producers' transactions."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT number FROM {ORDERS}")
        return {(number, site.queue) for (number,) in cursor.fetchall()}


def held_keys():
    return list(apps.get_model("django_retrykit.UniqueKey").objects.values_list("task_id", flat=True))


def overrun(site, struck):
    """The jobs that ran more often than their policy and the faults explain.

    A step is one attempt, after so many snoozes. Each fault that comes after a job's start may repeat its steps.
    So may a graceful stop, if the step crashes: a worker that is stopping does not hold a crash against the job.
    """
    starts = defaultdict(lambda: defaultdict(list))
    for entry in ledger.read(site.queue):
        if entry["event"] == "delayed":  # a step in RabbitMQ, which passes it between queues at least once
            starts[_job(entry)][0, 0, False].append(entry["at"])
        if entry["event"] == "started":
            starts[_job(entry)][entry["attempt"], entry["snoozes"], entry.get("crashes")].append(entry["at"])
    return {job for job, steps in starts.items() if _is_overrun(steps, struck)}


def repeated(site):
    """The jobs that are acknowledged early, and yet began one attempt twice."""
    starts = Counter(
        (_job(entry), entry["attempt"]) for entry in ledger.read(site.queue) if entry.get("once")
    )
    return {job for (job, _), count in starts.items() if count > 1}


def _failed(reason):
    rows = _rows().filter(status="failed", reason=reason).values_list("task_id", "queue")
    return {(int(task_id), queue) for task_id, queue in rows}


def called_lost(site, faults):
    """The jobs that stand as lost though no server has forgotten any, unless a killed worker had just ended them."""
    if any(fault.name in faults.forgetting for fault in faults.struck):
        return set()
    return _failed("lost") - _near_a_kill(_successes_at(site), faults.struck)


def called_dead(site, struck):
    """The jobs that succeeded, and yet have a `crashed` row though no process was killed near the end of a run."""
    killed = _near_a_kill([*_successes_at(site), *_retries_at(site)], struck)
    return (_failed("crashed") & set(successes(site))) - killed


def _near_a_kill(moments, struck):
    kills = [
        # The end of a job is written late if the fault before the kill has taken its store away.
        ((before.began if before and before.name.startswith(_OUTAGES) else fault.began) - _REACH, fault.ended)
        for before, fault in pairwise([None, *struck])
        if fault.name.startswith(("kill a worker", "kill a child"))
    ]
    return {job for job, at in moments if any(first <= at <= last for first, last in kills)}


def _successes_at(site):
    return [(_job(entry), entry["at"]) for entry in ledger.read(site.queue) if entry["event"] == "succeeded"]


def _retries_at(site):
    """An attempt that sends a retry takes 20 ms at most, so the time of its start stands for that of its end."""
    starts = [entry for entry in ledger.read(site.queue) if entry["event"] == "started"]
    attempts = {(_job(entry), entry["attempt"]) for entry in starts}
    return [(_job(entry), entry["at"]) for entry in starts if (_job(entry), entry["attempt"] + 1) in attempts]


def _is_overrun(steps, struck):
    first = min(map(min, steps.values()))
    for (attempt, _, crashes), times in steps.items():
        near = [fault for fault in struck if fault.ended + _REACH >= first and fault.began <= max(times)]
        faults = sum(fault.repeats + bool(crashes and fault.name.startswith("stop")) for fault in near)
        if attempt > MAX_ATTEMPTS or len(times) > 1 + faults:
            return True
    return False


def _job(entry):
    return entry["job"], entry["queue"]


def report(site, jobs, faults, workflows, checkouts):
    """Print the verdict, and return whether all is well."""
    lost, too_often, succeeded = (
        jobs - Progress(site).accounted(),
        overrun(site, faults.struck),
        successes(site),
    )
    print(f"  {len(faults.struck)} faults: {dict(Counter(fault.name for fault in faults.struck))}")
    reasons = dict(Counter(_rows().values_list("reason", flat=True)))
    print(f"  {len(jobs):,} jobs: {len(succeeded):,} succeeded; rows: {reasons}")
    print(f"  of which from the producers' transactions: {len(committed(site)):,}")
    print(f"  succeeded more than once: {sum(count > 1 for count in succeeded.values())}")
    wrong = {"lost": lost, "ran too often": too_often, "began twice": repeated(site), "stalls": faults.stalls}
    wrong["ran though rolled back"] = set(map(_job, ledger.read(site.queue))) - jobs
    wrong["called dead"] = called_dead(site, faults.struck)
    wrong["called lost"] = called_lost(site, faults)
    wrong["stuck unique keys"] = held_keys()
    wrong |= workflows.report(faults.struck) | checkouts.report()
    for name, found in wrong.items():
        print(f"  {name}: {len(found)} {sorted(found)[:10] or ''}", flush=True)
    for job in sorted(too_often | wrong["called dead"] | wrong["called lost"])[:3]:
        _tell_the_story(site, job, faults.struck)
    return not any(wrong.values())


def _tell_the_story(site, job, struck):
    entries = [entry for entry in ledger.read(site.queue) if _job(entry) == job]
    first, last = entries[0]["at"], entries[-1]["at"]
    lines = [(e["at"], f"{e['event']} {e.get('attempt', '')} in process {e['pid']}") for e in entries]
    near = [fault for fault in struck if fault.ended > first - 30 and fault.began < last]
    lines += [(fault.began, f"{fault.name}, for {fault.ended - fault.began:.1f} s") for fault in near]
    print(f"  job {job}:", *(f"    {at - first:6.1f} s  {what}" for at, what in sorted(lines)), sep="\n")
