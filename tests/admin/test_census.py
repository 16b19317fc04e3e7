"""With very many failed rows, the first pages and the alerts read a dispatcher's count."""

import json
import re
from datetime import timedelta
from itertools import count

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from celery_retrykit.alerts.conditions import incidents
from django_retrykit.models import Control, FailedJob
from django_retrykit.stores import census
from tests.admin.conftest import JOBS
from tests.formats.test_formats import SAMPLES

_numbers = count()


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def site(request, make_site, monkeypatch):
    monkeypatch.setattr(census, "FEW_ROWS", 20)
    monkeypatch.setattr(census, "SMALL_CAUSE", 5)
    with make_site("memory://", request.param) as site:
        add("large", 30, "acme")
        add("large", 10, "globex")
        add("middling", 25)
        add("small", 3)
        take()
        yield site


def add(cause, rows, part="", ago=3600, **fields):
    for _ in range(rows):
        at = timezone.now() - timedelta(seconds=ago) + timedelta(milliseconds=next(_numbers) % 1000)
        FailedJob.objects.create(task_name=cause, fingerprint=cause, part=part, failed_at=at, **fields)


def take():
    Control.objects.filter(kind="turn").delete()
    census.Census("default").take()


@pytest.fixture
def shown(site, staff):
    client = staff("view")

    def read(page="incidents"):
        text = client.get(f"{JOBS}{page}/").text
        figures = re.findall(r'data-key="([^"]*)">\s*(?:<tr>\s*)?<td class="rk-number[^>]*>(\d+)', text)
        return {name: int(number) for name, number in figures} | {"is counted": "rk-counted" in text}

    return read


ALL = {"large": 40, "acme": 30, "globex": 10, "middling": 25, "small": 3, "is counted": True}


def test_a_page_counts_no_large_cause_and_adds_what_has_failed_since(shown):
    with CaptureQueriesContext(connection) as queries:
        assert shown() == shown("overview") == ALL
    counts = [each["sql"] for each in queries if re.search(r"COUNT\(.*_failedjob", each["sql"])]
    assert all(">=" in sql or "IN ('small')" in sql for sql in counts), counts

    add("large", 2, "acme", ago=0)
    add("small", 1, ago=0)
    add("new", 7, ago=0)
    assert shown() == ALL | {"large": 42, "small": 4, "new": 7}


def test_what_is_dealt_with_goes_at_once_or_with_the_next_count(shown):
    FailedJob.objects.filter(part="globex").update(status="discarded")
    FailedJob.objects.filter(fingerprint="middling").delete()
    for cause in ("small", "large"):
        FailedJob.objects.filter(fingerprint=cause, status="failed").earliest("failed_at").delete()
    assert shown() == {"large": 30, "small": 2, "is counted": True}
    take()
    assert shown() == {"large": 29, "small": 2, "is counted": True}


def test_few_rows_are_counted_by_the_page_again(shown):
    FailedJob.objects.exclude(fingerprint="small").update(status="resolved")
    assert shown() == {"small": 3, "is counted": False}
    take()
    assert not Control.objects.filter(kind="census").exists()


def test_one_dispatcher_counts_and_no_part_is_stored(site):
    add("late", 1)
    census.Census("default").take()
    assert not re.search("late|acme", Control.objects.get(kind="census").data)


def test_alerts_read_it_and_leave_out_another_environment(site):
    add("theirs", 6, environment="staging")
    take()
    add("new", 1, ago=0)
    found = {each.ref: each.count for each in incidents(site.runtime)}
    assert found == {"large": 40, "middling": 25, "small": 3, "new": 1}


def test_the_stored_format(site):
    sample = json.loads((SAMPLES / "census.json").read_text())
    Control.objects.filter(kind="census").update(data=json.dumps(sample))
    assert {c.fingerprint: c.count for c in census.Census("default").read().causes}["sample"] == 4
