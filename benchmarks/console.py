"""the admin with a million rows and a million parked jobs; ms, median (lowest to highest) of 7"""

import time
import tracemalloc

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from benchmarks import million
from benchmarks.harness import OURS, large_databases, plain_redis, say, site_for, spread
from celery_retrykit.operations.requeue.batches import run_batches
from django_retrykit.models import FailedJob

ROWS = 1_000_000


def pages() -> None:
    client, job = Client(), FailedJob.objects.get(pk=ROWS // 3)
    client.force_login(User.objects.create_superuser("admin"))
    searches = {
        "a value": "333332",
        "a name and a value": "order_id%3D333332",
        "an email address": "Customer333332@example.test",
        "a task id": job.task_id,
        "the start of a task id": job.task_id[:8],
        "a word of every error": "unavailable",
        "a value of every job": "19.90",
        "a common and a rare word": "unavailable+333332",
        "what no job has": "nowhere",
    }
    for name, page in {
        "list": "",
        "filter by status and task": "?status__exact=failed&task_name=shop.task3",
        "filter by incident": f"?status__exact=failed&fingerprint={job.fingerprint}",
        "filter that finds nothing": "?reason__exact=crashed",
        "filter by part": "?part=partner7",
        **{f"search for {what}": f"?q={query}" for what, query in searches.items()},
        "all jobs": "jobs/",
        **{f"all jobs, search for {what}": f"jobs/?q={query}" for what, query in searches.items()},
        "overview": "overview/",
        "waiting": "waiting/",
        **{f"waiting, search for {what}": f"waiting/?q={query}" for what, query in searches.items()},
        "detail": f"{job.pk}/change/",
    }.items():
        times = []
        for _ in range(8):
            connection.queries_log.clear()
            started = time.monotonic()
            with CaptureQueriesContext(connection) as queries:
                response = client.get(f"/admin/django_retrykit/failedjob/{page}")
            times.append(1000 * (time.monotonic() - started))
        is_rare = "333332" in page or job.task_id[:8] in page
        assert (response.status_code, response.text.count(f">{job.task_id}<") if is_rare else 0) == (
            200,
            is_rare * (1 if page.startswith("waiting") else 2),
        ), name
        say(name, f"{spread(times[1:], 0)}; {len(queries)} queries")


def requeue(runtime: object) -> None:
    started = time.monotonic()
    requeued = FailedJob.objects.filter(task_name="shop.task3").requeue()
    say(f"requeueing {requeued:,} rows returns after", f"{1000 * (time.monotonic() - started):.0f} ms")
    tracemalloc.start()
    for sent in (1000, 2000, 4000):
        tracemalloc.reset_peak()
        while requeued.batch.load().sent < sent:
            run_batches(runtime)
        say(
            f"peak of Python's heap, up to {sent:,} sent",
            f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB",
        )
    tracemalloc.stop()


def main() -> None:
    for server in large_databases():
        print(f"  On {type(server).__name__}")
        with plain_redis() as redis, server as database:
            with site_for(OURS, redis, database=database.database()) as site:
                million.fill(site.runtime, ROWS)
                pages()
                requeue(site.runtime)
