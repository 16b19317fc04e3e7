"""With very many failed rows, the first pages and the alerts read a dispatcher's count."""

import json
import re
from datetime import timedelta
from itertools import count

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from celery_retrykit.alerts.conditions import SOURCES, incidents
from celery_retrykit.alerts.tracking import Tracker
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


def test_no_part_is_stored(site):
    assert not re.search("globex|acme", Control.objects.get(kind="census").data)


def test_alerts_read_it_and_leave_out_another_environment(site):
    add("theirs", 6, environment="staging")
    take()
    add("new", 1, ago=0)
    found = {each.ref: each.count for each in incidents(site.runtime)}
    assert found == {"large": 40, "middling": 25, "small": 3, "new": 1}


def test_alerts_count_their_own_share_of_a_cause(site):
    add("small", 1, ago=60, environment="staging")
    add("theirs", 6, environment="staging")
    add("theirs", 1, ago=60)
    take()
    add("large", 2, ago=0, environment="staging")
    found = {each.ref: each.count for each in incidents(site.runtime)}
    assert found == {"large": 40, "middling": 25, "small": 3, "theirs": 1}


def test_an_old_count_neither_opens_nor_clears_an_incident(site):
    def told():
        (tracker := Tracker(site.runtime)).look(SOURCES, site.runtime)
        return sorted((alert.ref, alert.news) for state in tracker.states.values() for alert in state.alerts)

    FailedJob.objects.filter(fingerprint="small").update(status="discarded")
    assert (opened := told()) == [("large", "opened"), ("middling", "opened")]
    middling = FailedJob.objects.filter(fingerprint="middling")
    middling.update(status="requeued")
    take()
    middling.update(status="failed")  # as a revoke does, which leaves their time as it was
    assert told() == opened
    middling.update(status="resolved")
    assert ("middling", "cleared") in told()


def test_a_job_that_fails_again_counts_once(shown):
    FailedJob.objects.filter(fingerprint="middling").update(failed_at=timezone.now(), generation=1)
    add("new", 2, ago=0, generation=1)
    assert shown() == ALL | {"new": 2}


def test_a_cause_outlives_its_newest_row_during_the_count(shown):
    def discard_it(execute, sql, *rest):
        if re.search(r"failed_at. IN", sql) and newest:
            FailedJob.objects.filter(pk=newest.pop()).update(status="discarded")
        return execute(sql, *rest)

    newest = [FailedJob.objects.filter(fingerprint="middling").latest("failed_at").pk]
    FailedJob.objects.filter(fingerprint="large").delete()
    with connection.execute_wrapper(discard_it):
        take()
    assert (newest, shown()["middling"]) == ([], 24)


def test_the_stored_format(site):
    sample = json.loads((SAMPLES / "census.json").read_text())
    Control.objects.filter(kind="census").update(data=json.dumps(sample))
    assert {c.fingerprint: c.count for c in census.Census("default").read().causes}["sample"] == 4
