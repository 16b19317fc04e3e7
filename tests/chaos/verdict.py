"""What came of a chaos run, by a ledger that is kept apart from retrykit. A job is its number and its queue."""

from collections import Counter, defaultdict

from django.apps import apps
from django.db import connection

from tests.chaos.producer import FIRST_ORDER, ORDERS
from tests.support import ledger

MAX_ATTEMPTS = 4
#: A fault can take the acknowledgement of a run that began this long before it.
_REACH = 3.0


def successes(site):
    return Counter(_job(entry) for entry in ledger.read(site.queue) if entry["event"] == "succeeded")


def accounted(site):
    return {(int(row.task_id), row.queue) for row in _rows(site) if row.status == "failed"} | set(
        successes(site)
    )


def _rows(site):
    return [row for row in site.rows() if not row.task_name.startswith("chaos.unique")]


def runs(site, with_orders):
    return sum(with_orders or entry["job"] < FIRST_ORDER for entry in ledger.read(site.queue))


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
    """
    starts = defaultdict(lambda: defaultdict(list))
    for entry in ledger.read(site.queue):
        if entry["event"] == "started":
            starts[_job(entry)][entry["attempt"], entry["snoozes"]].append(entry["at"])
    return {job for job, steps in starts.items() if _is_overrun(steps, struck)}


def repeated(site):
    """The jobs that are acknowledged early, and yet began one attempt twice."""
    starts = Counter(
        (_job(entry), entry["attempt"]) for entry in ledger.read(site.queue) if entry.get("once")
    )
    return {job for (job, _), count in starts.items() if count > 1}


def _is_overrun(steps, struck):
    first = min(map(min, steps.values()))
    for (attempt, _), times in steps.items():
        faults = sum(f.repeats for f in struck if f.ended + _REACH >= first and f.began <= max(times))
        if attempt > MAX_ATTEMPTS or len(times) > 1 + faults:
            return True
    return False


def _job(entry):
    return entry["job"], entry["queue"]


def report(site, jobs, faults):
    """Print the verdict, and return whether all is well."""
    lost, too_often, succeeded = jobs - accounted(site), overrun(site, faults.struck), successes(site)
    print(f"  {len(faults.struck)} faults: {dict(Counter(fault.name for fault in faults.struck))}")
    reasons = dict(Counter(row.reason for row in _rows(site)))
    print(f"  {len(jobs):,} jobs: {len(succeeded):,} succeeded; rows: {reasons}")
    print(f"  of which from the producers' transactions: {len(committed(site)):,}")
    print(f"  succeeded more than once: {sum(count > 1 for count in succeeded.values())}")
    wrong = {"lost": lost, "ran too often": too_often, "began twice": repeated(site), "stalls": faults.stalls}
    wrong["ran though rolled back"] = set(map(_job, ledger.read(site.queue))) - jobs
    wrong["stuck unique keys"] = held_keys()
    for name, found in wrong.items():
        print(f"  {name}: {len(found)} {sorted(found)[:10] or ''}", flush=True)
    for job in sorted(too_often)[:3]:
        _tell_the_story(site, job, faults.struck)
    return not any(wrong.values())


def _tell_the_story(site, job, struck):
    entries = [entry for entry in ledger.read(site.queue) if _job(entry) == job]
    first, last = entries[0]["at"], entries[-1]["at"]
    lines = [(e["at"], f"{e['event']} {e.get('attempt', '')} in process {e['pid']}") for e in entries]
    near = [fault for fault in struck if fault.ended > first - 30 and fault.began < last]
    lines += [(fault.began, f"{fault.name}, for {fault.ended - fault.began:.1f} s") for fault in near]
    print(f"  job {job}:", *(f"    {at - first:6.1f} s  {what}" for at, what in sorted(lines)), sep="\n")
