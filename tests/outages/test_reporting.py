import logging
from types import SimpleNamespace

import pytest
import redis
from django.db import OperationalError

from celery_retrykit.outages import reporting
from celery_retrykit.outages.health import Health
from celery_retrykit.outages.reporting import DATABASE, unless_down


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "celery_retrykit")
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(reporting, "time", clock)
    monkeypatch.setattr(reporting, "_outages", {})
    return clock


def said(caplog, level):
    return [record.getMessage().partition(" (")[0] for record in caplog.records if record.levelname == level]


def fail(error):
    raise error


def test_an_outage_gets_one_warning_and_one_when_it_is_over(clock, caplog):
    locked, free = (Health(name, lambda: None, DATABASE) for name in ("one table", "another"))
    for clock.now in range(200):
        with unless_down("Cannot read"):
            locked.call(fail, TimeoutError())
        with unless_down("Cannot write"):
            raise OperationalError("refused")
        free.call(lambda: None)
    assert said(caplog, "WARNING") == ["Cannot use the database; retrykit goes on trying"]
    assert said(caplog, "INFO") == ["Cannot read", "Cannot write"]
    for clock.now in range(200, 220):
        free.call(lambda: None)
    assert said(caplog, "WARNING")[1:] == ["The outage is over: the database answers again"]


def test_each_server_has_its_own_outage(caplog):
    for error in (redis.ConnectionError(), OperationalError(), redis.TimeoutError()):
        with unless_down("Cannot read"):
            raise error
    assert [line.partition(";")[0] for line in said(caplog, "WARNING")] == [
        "Cannot use Redis",
        "Cannot use the database",
    ]


@pytest.mark.parametrize("error", [TypeError(), redis.ResponseError("WRONGTYPE"), KeyboardInterrupt()])
def test_an_error_that_is_no_outage_is_raised(error, caplog):
    with pytest.raises(type(error)), unless_down("Cannot read"):
        raise error
    assert not caplog.records
