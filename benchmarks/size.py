"""the first pages at one and at ten million rows, and retention; ms, median (lowest to highest)"""

import threading
import time
from dataclasses import replace
from uuid import uuid4

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from benchmarks import million
from benchmarks.harness import OURS, large_databases, plain_redis, say, site_for, spread
from celery_retrykit.jobs.retention import prune
from celery_retrykit.runtime import Runtime
from django_retrykit.models import FailedJob
from django_retrykit.stores.census import Census

SETTINGS = {"RETENTION": {"resolved": "1d"}}
PRUNED_FOR = 30.0


def pages() -> None:
    client, started = Client(), time.monotonic()
    Census("default").take()
    say("    the census takes", f"{time.monotonic() - started:.1f} s")
    client.force_login(User.objects.create_superuser(uuid4().hex))
    for page in ("overview", "incidents"):
        times = []
        for _ in range(16):
            started = time.monotonic()
            response = client.get(f"/admin/django_retrykit/failedjob/{page}/")
            times.append(1000 * (time.monotonic() - started))
        assert "rk-counted" in response.text
        say(f"    {page}", spread(times[1:], 0))


def retention(runtime: Runtime) -> None:
    """One dispatcher prunes at its own pace, while ten jobs a second get rows."""
    model = runtime.failures.get(FailedJob.objects.values_list("job_id", flat=True).first())
    old, writes, steps = FailedJob.objects.filter(status="resolved"), [], []
    before, end = old.count(), time.monotonic() + PRUNED_FOR

    def write() -> None:
        while (started := time.monotonic()) < end:
            runtime.failures.save(replace(model, job_id=uuid4().hex, status="failed", revision=0), b"", True)
            writes.append(1000 * (time.monotonic() - started))
            time.sleep(0.1)
        connection.close()

    (writer := threading.Thread(target=write)).start()
    while (started := time.monotonic()) < end:
        rest = prune(runtime)
        steps.append(1000 * (time.monotonic() - started))
        time.sleep(rest)
    writer.join()
    say("    retention deletes, in rows a second", f"{(before - old.count()) / PRUNED_FOR:.0f}")
    say("    each of its steps takes", spread(steps, 0))
    say("    a new row meanwhile takes", spread(writes, 0))


def main() -> None:
    for server in large_databases():
        with plain_redis() as redis, server:
            for rows in (1_000_000, 10_000_000):
                print(f"  {rows:,} rows on {type(server).__name__}")
                with site_for(OURS, redis, database=server.database(), retrykit=SETTINGS) as site:
                    million.fill(site.runtime, rows, with_parked=False, is_bare=rows > 1_000_000)
                    pages()
                    if rows == 1_000_000:
                        retention(site.runtime)
