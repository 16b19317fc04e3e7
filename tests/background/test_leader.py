import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from celery_retrykit.background import leader
from celery_retrykit.background.leader import Election
from celery_retrykit.runtime import Runtime
from tests.support.needs import until

ON_SERVERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("postgresql", "mariadb")]


@pytest.fixture(scope="module", params=[pytest.param(None, id="redis"), "sqlite", *ON_SERVERS])
def site(request, make_site):
    with make_site("memory://" if request.param else "redis", request.param) as site:
        yield site


@pytest.fixture
def join(site, key, monkeypatch):
    """Each test has an environment of its own."""
    monkeypatch.setattr(leader, "EXPIRES_AFTER", 600)

    def join(queues=("default",), environment=key):
        settings = site.runtime.settings.model_copy(update={"ENVIRONMENT": environment})
        vars(settings)["scope"] = replace(site.runtime.scope, environment=environment)
        runtime = Runtime(site.app, settings, site.runtime.publisher)
        election = Election(runtime, None if queues is None else lambda: queues)
        election.renew()
        return election

    return join


def leading(*elections):
    for election in elections:
        election.renew()
    return [election.is_leader() for election in elections]


def test_the_first_leads_until_it_leaves(join):
    first, second, third = join(["a"]), join(["b", "c"]), join(None)
    assert leading(third, second, first) == [False, False, True]
    assert first.runtime.dispatchers.queues() == {"a", "b", "c"}
    first.leave()
    assert (first.is_leader(), leading(third, second)) == (False, [False, True])
    second.leave()
    assert (leading(third), first.runtime.dispatchers.queues()) == ([True], set())


def test_a_silent_leader_is_replaced_and_does_not_get_the_lead_back(join, monkeypatch):
    frozen, other = join(), join()
    with monkeypatch.context() as briefly:
        briefly.setattr(leader, "EXPIRES_AFTER", 0.1)
        frozen.renew()
    until(lambda: leading(other) == [True])
    assert not frozen.is_leader()
    assert leading(frozen, other) == [False, True]


def test_a_wrong_clock_changes_nothing(join, monkeypatch):
    first, real = join(), time.time
    for error in (-7200, 7200):
        monkeypatch.setattr(time, "time", lambda error=error: real() + error)
        assert leading(join(), first) == [False, True]


def test_each_environment_has_a_leader(join, key):
    assert leading(join(), join(environment=f"other{key}"), join()) == [True, True, False]


def test_each_set_of_tasks_has_a_leader_and_a_worker_comes_first(join, monkeypatch):
    command = join(None)
    assert command.is_leader_of_its_tasks()
    worker, second = join(), join()
    command.renew()
    monkeypatch.setattr(leader, "protected_tasks", lambda app: [])
    elections = command, worker, second, join()
    assert [each.is_leader_of_its_tasks() for each in elections] == [False, True, False, True]
    assert [each.is_leader() for each in elections] == [True, False, False, False]


def test_a_leader_that_has_lost_another_server_lets_the_next_one_try(join, monkeypatch):
    cut_off, other = join(), join()
    monkeypatch.setattr(leader, "longest_outage", lambda: 60)
    assert leading(cut_off, other) == [True, False]  # it has only just begun to lead
    monkeypatch.setattr(leader, "STEP_DOWN_AFTER", 0)
    assert leading(cut_off, other) == [False, True]


def test_the_stored_format(make_site, key):
    sample = json.loads((Path(__file__).parents[1] / "formats/3/dispatchers.json").read_text())
    with make_site("redis", None, retrykit={"KEY_PREFIX": key}) as site:
        site.runtime.redis.hset(f"{key}:dispatchers:1", mapping=sample)
        assert site.runtime.dispatchers.live() == [("command", "digest", False), ("worker", "digest", True)]
        assert site.runtime.dispatchers.queues() == {"celery"}
