"""Searches and pages with a million live jobs and five million in the history. TRACKED_JOBS sets another total."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from django.db import connection

from benchmarks import harness
from celery_retrykit import find_jobs
from celery_retrykit.jobs.tracking import buffer_of
from celery_retrykit.stores.index import term_of
from celery_retrykit.stores.tracked import record_key
from django_retrykit.models import TrackedJob, TrackedTerm
from django_retrykit.models.jobs import starting_with
from django_retrykit.stores.pruning import PAGE
from tests.project import tasks
from tests.support import ledger
from tests.support.people import Person
from tests.support.site import Site

_STEP = 200_000


def fill(site: Site, total: int) -> str:
    """Copy one real job by SQL, and return its id. One in six is queued, and each has a value of its own.

    The copies have the first job's other values, so those are as common as a value can be.
    """
    first = tasks.play.delay("shop", ["ok"], order_id=4711, currency="EUR")
    buffer = buffer_of(site.runtime)
    assert buffer
    buffer.write(buffer.store)
    quote, key = connection.ops.quote_name, record_key(first.id, "")
    jobs, terms = quote(TrackedJob._meta.db_table), quote(TrackedTerm._meta.db_table)
    is_mysql = connection.vendor == "mysql"
    new_key = "MD5(CONCAT('job', n))"
    own_digits = (
        "CONV(LEFT(MD5(n), 15), 16, 10)" if is_mysql else "('x' || LEFT(MD5(n::text), 15))::bit(60)::bigint"
    )
    changed = {
        "key": new_key,
        "task_id": "CONCAT('job-', n)",
        "state": "CASE WHEN MOD(n, 6) = 0 THEN 'queued' ELSE 'succeeded' END",
        "since": f"since - n * {80_000 / total}",
        "message": "CASE WHEN MOD(n, 6) = 0 THEN message ELSE '' END",
    }
    names = [each.column for each in TrackedJob._meta.concrete_fields]
    columns, values = (
        ", ".join(map(quote, names)),
        ", ".join(changed.get(name, quote(name)) for name in names),
    )
    rare = _only_term_of_4711(key)
    with connection.cursor() as cursor:
        for start in range(1, total, _STEP):
            end = min(start + _STEP, total) - 1
            numbers = (
                f"(SELECT seq AS n FROM seq_{start}_to_{end}) s"
                if is_mysql
                else f"generate_series({start}, {end}) n"
            )
            cursor.execute(
                f"INSERT INTO {jobs} ({columns}) SELECT {values} FROM {jobs}, {numbers} WHERE {quote('key')} = '{key}'"
            )
            cursor.execute(
                f"INSERT INTO {terms} (job, digits, {quote('sequence')}) SELECT {new_key}, "
                f"CASE WHEN digits = {rare} THEN {own_digits} ELSE digits END, {quote('sequence')} - n "
                f"FROM {terms}, {numbers} WHERE job = '{key}'"
            )
        cursor.execute(f"ANALYZE {'TABLE ' if is_mysql else ''}{jobs}, {terms}")
    return str(first.id)


def _only_term_of_4711(key: str) -> int:
    own = TrackedTerm.objects.filter(starting_with(term_of("4711")[:12]), job=key)
    return own.values_list("digits", flat=True).get()


def milliseconds(run: Callable[[], object]) -> str:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        run()
        times.append((time.perf_counter() - began) * 1000)
    return f"{statistics.median(times):.0f} ms"


def _first_hundred(where: dict[str, Any]) -> object:
    return list(islice(find_jobs(**where), 100))


def measure(site: Site, task_id: str) -> None:
    person = Person("bench")
    searches: dict[str, dict[str, Any]] = {
        "a rare argument": {"arguments": {"order_id": 4711}},
        "an argument that every job has": {"arguments": {"currency": "EUR"}},
        "both": {"arguments": {"currency": "EUR", "order_id": 4711}},
        "an argument that no job has": {"arguments": {"order_id": "EUR"}},
        "an id": {"task_id": task_id},
        "a state": {"state": "queued"},
        "no condition": {},
    }
    for label, where in searches.items():
        harness.say(f"  find_jobs, first 100: {label}", milliseconds(partial(_first_hundred, where)))
    for label, query in {"4711": "4711", "EUR": "EUR", "EUR 4711": "EUR 4711", "an id": task_id}.items():
        harness.say(f"  the search box: {label}", milliseconds(partial(person.open, "jobs/", q=query)))
    for label, address in {
        "a job's page": f"job/{record_key(task_id, '')}/",
        "the overview": "overview/",
    }.items():
        harness.say(f"  {label}", milliseconds(partial(person.open, address)))
    oldest = list(
        TrackedJob.objects.filter(state="succeeded")
        .order_by("since")
        .values_list("key", flat=True)[: 5 * PAGE]
    )
    TrackedJob.objects.filter(key__in=oldest).update(since=0)
    assert site.runtime.database
    harness.say(
        f"  pruning {PAGE} jobs", milliseconds(site.runtime.database.duties()["expired tracked jobs"])
    )


def main() -> None:
    total = int(os.environ.get("TRACKED_JOBS", 6_000_000))
    for server in harness.large_databases():
        with server, Site(ledger.folder(), database=server.database()) as site:
            harness.say(type(server).__name__, f"{total:,} jobs")
            measure(site, fill(site, total))
