from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from django.db import transaction

from celery_retrykit.jobs.counting import EventBuffer
from celery_retrykit.operations import trends
from celery_retrykit.stores.trends import GIVE_UP, RETRY, Event, this_hour, this_minute
from django_retrykit.admin import overview
from django_retrykit.models import Tally, Trend
from tests.project import tasks


def on_both_pages(site, span="day", hours=24):
    """The retries and the give-ups."""
    by_task = trends.by_task(site.runtime, trends.first_hour(hours * 3600)).values()
    totals = [sum(each.retries for each in by_task), sum(each.give_ups for each in by_task)]
    assert [total for _, total, *_ in overview._chart(span)["series"]] == totals
    return totals


@pytest.fixture
def site(local, monkeypatch):
    now = this_minute() * 60.0
    monkeypatch.setattr("celery_retrykit.stores.trends.time", SimpleNamespace(time=lambda: now))
    return local


@pytest.mark.parametrize(("span", "hours"), [("day", 24), ("week", 168)])
def test_both_pages_begin_at_the_same_minute(site, span, hours):
    first = trends.first_hour(hours * 3600) * 60
    minutes = {first - 1: 100, first: 10, this_minute(): 1}
    site.runtime.trends.add(
        {Event(at, "play", kind): n for at, n in minutes.items() for kind in (RETRY, GIVE_UP, 2)}
    )
    assert on_both_pages(site, span, hours) == [11, 11]


def test_what_version_0_2_has_counted_still_shows(site):
    Tally.objects.create(key="retries", minute=this_minute(), count=7)
    Trend.objects.create(key="any", hour=this_hour(), task="play", kind=1, count=7)
    site.runtime.trends.add({Event(this_minute(), "play", RETRY): 1})
    assert on_both_pages(site) == [8, 0]


def test_events_wait_out_an_outage_and_are_counted_once(site):
    buffer = EventBuffer(site.runtime)
    buffer.count("play", RETRY)
    with (
        patch.object(site.runtime.trends, "add", side_effect=ConnectionError),
        pytest.raises(ConnectionError),
    ):
        buffer.flush()
    buffer.count("x" * 300, RETRY)
    for _ in range(2):
        buffer.flush()
    assert on_both_pages(site) == [2, 0]


def test_a_give_up_is_counted_once_its_row_is_committed(site, key):
    with suppress(KeyError), transaction.atomic():
        tasks.play.apply((key, ["giveup"]))
        raise KeyError
    with transaction.atomic():
        tasks.play.apply((key, ["giveup"]))
        assert not Tally.objects.exists()
    assert (on_both_pages(site), len(site.rows())) == ([0, 1], 1)
