"""the admin with a million rows on PostgreSQL; ms, median (lowest to highest) of 7"""

import logging
import time
import tracemalloc

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from benchmarks.harness import OURS, plain_redis, say, site_for, spread
from celery_retrykit.operations.batches import run_batches
from django_retrykit.models import FailedJob
from tests import tasks
from tests.support import servers

ROWS = 1_000_000

# Copies of one real row: 50 causes in 10 tasks over 30 days, every message different, nine in ten still failed.
FILL = """
INSERT INTO django_retrykit_failedjob (
    job_id, generation, revision, task_id, task_name, queue, status, reason, attempts, exception_type,
    exception_message, traceback, fingerprint, failed_at, changed_at, history, holds_chord, linked_ids,
    parameters, redact, format_version, message
)
SELECT md5(i::text), 0, 1, md5(i::text)::uuid::text, 'shop.task' || i %% 10, 'queue' || i %% 3,
    CASE WHEN i %% 10 = 0 THEN 'resolved' ELSE 'failed' END, reason, attempts, 'partner.Error' || i %% 50,
    '503 Service Unavailable for order ' || i, traceback, md5((i %% 50)::text),
    now() - (%s - i) * interval '2.5 seconds', now(), history, false, linked_ids, parameters, redact, 1, message
FROM django_retrykit_failedjob, generate_series(1, %s) i
"""


def fill() -> None:
    logging.disable(logging.ERROR)
    tasks.play.apply(("bench", ["fail"]))
    logging.disable(logging.NOTSET)
    with connection.cursor() as cursor:
        cursor.execute("SET maintenance_work_mem = '1GB'")
        cursor.execute(
            "SELECT indexname, indexdef FROM pg_indexes WHERE indexname ~ '^retrykit' AND tablename ~ 'failedjob'"
        )
        indexes = cursor.fetchall()
        for name, _ in indexes:
            cursor.execute(f"DROP INDEX {name}")
        cursor.execute(FILL, (ROWS, ROWS))
        for _, definition in indexes:
            cursor.execute(definition)
        cursor.execute("VACUUM ANALYZE")


def pages() -> None:
    client, job = Client(), FailedJob.objects.get(pk=ROWS // 3)
    client.force_login(User.objects.create_superuser("admin"))
    for name, page in {
        "overview": "overview/",
        "incidents": "incidents/",
        "list": "",
        "filter by status and task": "?status__exact=failed&task_name=shop.task3",
        "filter by incident": f"?status__exact=failed&fingerprint={job.fingerprint}",
        "filter that finds nothing": "?reason__exact=crashed",
        "search for a task id": f"?q={job.task_id}",
        "search for a rare word": "?q=333333",
        "search for an error class": "?q=Error17",
        "search for a word in every row": "?q=unavailable",
        "detail": f"{job.pk}/change/",
    }.items():
        times = []
        for _ in range(8):
            started = time.monotonic()
            with CaptureQueriesContext(connection) as queries:
                assert client.get(f"/admin/django_retrykit/failedjob/{page}").status_code == 200
            times.append(1000 * (time.monotonic() - started))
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
    with plain_redis() as redis, servers.PostgreSQL() as database:
        with site_for(OURS, redis, database=database.database()) as site:
            fill()
            pages()
            requeue(site.runtime)
