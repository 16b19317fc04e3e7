"""Telling a server that has lost its data from a database that is a copy. Each watch stands for one process."""

import shutil
from functools import partial
from unittest.mock import Mock
from uuid import uuid4

import pytest
from django.core import mail
from django.db import OperationalError, connection

from celery_retrykit.alerts.conditions import SOURCES
from celery_retrykit.alerts.delivery import send_alerts
from celery_retrykit.alerts.tracking import Tracker
from celery_retrykit.operations.held_back import hold_back
from celery_retrykit.stores.continuity import Cause, read_history
from celery_retrykit.stores.dispatchers import Dispatcher
from celery_retrykit.tracking import server_watch
from celery_retrykit.tracking.continuity import Continuity, continuity_of
from celery_retrykit.tracking.server_watch import RedisWatch, ServerWatch
from celery_retrykit.tracking.verdicts import LOST_IN_A_FAILOVER
from django_retrykit.models import Control
from tests.support import servers
from tests.support.people import Person
from tests.support.site import sqlite


def watch_of(site):
    runtime = site.runtime
    return ServerWatch(runtime, runtime.database, uuid4().hex, lambda: True, partial(hold_back, runtime))


def started(site):
    watch = watch_of(site)
    site.until(lambda: watch() and watch.has_verdict())
    return watch


def history(site):
    return read_history(site.runtime.controls)


def cause_at_a_start(site):
    started(site)
    return (doubt := history(site).doubt) and doubt.cause


def wipe(site):
    token = history(site).token
    if site.runtime.broker.is_redis:
        assert site.runtime.redis.delete(f"{site.runtime.prefix}:marker:1:{token}")
    else:
        with site.app.connection_for_write() as broker:
            broker.default_channel.queue_delete(f"retrykit.marker.1.{token}")


def back_up():
    """Returns the function that restores the backup."""
    saved = list(Control.objects.filter(kind="servers"))
    return lambda: [each.save() for each in saved]


def beside(make_site, site, broker=None, database=None, retrykit=None, **more):
    """The same project, with some of its settings changed."""
    settings = site.config["retrykit"] | (retrykit or {})
    return make_site(
        broker or site.config["broker"], database or site.config["database"], retrykit=settings, **more
    )


def copy_of(site):
    connection.close()
    database = sqlite(site.folder)
    shutil.copy(site.config["database"]["NAME"], database["NAME"])
    return database


@pytest.fixture
def site(make_site):
    with make_site(retrykit={"MAIL_ADMINS": True}) as site:
        yield site


@pytest.mark.parametrize(
    ("broker", "database"), [("redis", "sqlite"), ("rabbitmq", "postgresql"), ("redis", "mariadb")]
)
def test_a_wipe_that_a_process_sees_is_a_loss_and_no_doubt(make_site, broker, database):
    with make_site(broker, database) as site:
        one, other = started(site), started(site)
        one()
        assert continuity_of(site.runtime)._replace(looks=0) == Continuity()
        assert history(site).database_tables
        wipe(site)
        for watch in (other, one, other):
            watch()
        found = continuity_of(site.runtime)
        assert (bool(found.broker_lost_at), found.unsure_before) == (True, 0)
        assert bool(found.redis_changed_at) == (broker == "redis")
        assert [loss.is_whole for loss in history(site).losses] == [True]


def test_a_wipe_that_nobody_saw_is_a_doubt_that_holds_nothing_back(site):
    started(site)
    wipe(site)
    assert cause_at_a_start(site) == Cause.UNSEEN
    assert "no worker saw that happen" in continuity_of(site.runtime).why_unsure
    assert history(site).held_before == 0
    assert "Jobs are held back" not in Person("ada").open("overview/")


def test_a_new_process_lets_an_older_one_say_what_it_saw(site, monkeypatch):
    monkeypatch.setattr(server_watch, "WAIT_FOR_A_WITNESS", 600)
    older, newer = started(site), watch_of(site)
    site.runtime.dispatchers.renew(Dispatcher(older.name, "", True), [], 600)
    wipe(site)
    newer()
    assert not newer.has_verdict()
    older(), newer()
    assert (newer.has_verdict(), history(site).doubt, len(history(site).losses)) == (True, None, 1)


def test_a_redis_that_starts_from_a_snapshot_needs_no_person(make_site):
    with servers.Redis("--appendonly", "no") as redis, make_site(redis.url) as site:
        watch = started(site)
        redis.client.save()
        watch(), watch()
        redis.kill(), redis.start()
        assert cause_at_a_start(site) is None
        assert [loss.is_whole for loss in history(site).losses] == [False]
        before = continuity_of(site.runtime)
        redis.client.save()
        redis.kill(), redis.start()
        assert cause_at_a_start(site) is None
        after = continuity_of(site.runtime)
        assert (len(history(site).losses), after.broker_lost_at) == (1, before.broker_lost_at)
        assert 0 < after.broker_restarted[0] < after.broker_restarted[1] == after.redis_changed_at
        assert after.redis_changed_at > before.redis_changed_at


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_backup_is_told_from_a_failover_of_the_database(make_site, broker):
    with make_site(broker, "postgresql") as site:
        watch = started(site)
        restore = back_up()
        watch(), watch()
        restore()
        assert cause_at_a_start(site) is None
        for _ in range(LOST_IN_A_FAILOVER):
            watch()
        restore()
        assert cause_at_a_start(site) == Cause.RESTORED


def test_a_backup_that_is_restored_under_a_running_worker(site):
    watch = started(site)
    restore = back_up()
    watch()
    restore(), wipe(site)
    watch()
    assert history(site).doubt.cause == Cause.RESTORED


@pytest.mark.parametrize("environment", [{}, {"ENVIRONMENT": "staging"}], ids=["unnamed", "named"])
def test_a_copy_on_a_broker_with_the_same_address(make_site, site, environment):
    started(site)
    database = copy_of(site)
    wipe(site)
    with beside(make_site, site, database=database, retrykit=environment) as laptop:
        assert cause_at_a_start(laptop) == Cause.COPIED


def test_a_copy_that_reaches_the_real_broker_does_not_disturb_the_original(make_site, site):
    watch, database = started(site), copy_of(site)
    watch()
    with beside(make_site, site, database=database) as staging:
        assert cause_at_a_start(staging) == Cause.RESTORED
        started(staging), started(staging)
    assert (cause_at_a_start(site), history(site).losses) == (None, ())


def test_a_copy_and_a_move_on_a_broker_that_keeps_no_marker(make_site, local):
    started(local)
    with beside(make_site, local, database=copy_of(local)) as laptop:
        assert cause_at_a_start(laptop) == Cause.COPIED
    assert cause_at_a_start(local) is None
    with beside(make_site, local, conf={"broker_transport_options": {"queue_name_prefix": "new-"}}) as moved:
        assert cause_at_a_start(moved) == Cause.MOVED


def test_ordinary_changes_need_no_person(make_site):
    with servers.Redis() as redis, make_site(redis.url) as site:
        watch = started(site)
        redis.client.execute_command("ACL SETUSER shop on >new ~* &* +@all -info")
        other_name = redis.url.replace("127.0.0.1", "localhost")
        for changes in (
            {"broker": redis.url.replace("//", "//shop:new@")},
            {"broker": other_name},
            {"broker": f"{other_name};{redis.url}"},
            {"retrykit": {"ENVIRONMENT": "staging"}, "broker": redis.url.removesuffix("0") + "2"},
            {"retrykit": {"ENVIRONMENT": "production"}},
        ):
            with beside(make_site, site, **changes) as changed:
                assert (cause_at_a_start(changed), history(changed).losses) == (None, ()), changes
        watch()
        with beside(make_site, site, database=copy_of(site)) as moved_with_no_worker_running:
            assert cause_at_a_start(moved_with_no_worker_running) is None


def test_a_new_redis_for_retrykits_keys_holds_nothing_back(make_site, site):
    started(site)
    with beside(
        make_site, site, retrykit={"REDIS_URL": site.config["broker"].removesuffix("0") + "1"}
    ) as moved:
        assert (cause_at_a_start(moved), history(moved).held_before) == (Cause.UNSEEN, 0)
        assert history(moved).losses == ()


@pytest.mark.slow
def test_a_rabbitmq_user_who_may_not_make_the_marker(make_site, rabbitmq_server, key):
    rabbitmq_server.control("add_user", key, "secret")
    rabbitmq_server.control("set_permissions", key, "^q", ".*", "^q")
    with make_site(f"amqp://{key}:secret@127.0.0.1:{rabbitmq_server.port}//") as site:
        started(site)()
        assert (cause_at_a_start(site), history(site).losses) == (None, ())
        site.runtime.publisher.ping()


def test_a_verdict_outlasts_an_outage_of_redis_and_not_one_of_the_database(make_site, monkeypatch):
    with servers.Redis() as redis, make_site("memory://", retrykit={"REDIS_URL": redis.url}) as site:
        watch = started(site)
        redis.kill()
        watch()
        assert (watch.has_verdict(), cause_at_a_start(site)) == (True, None)
        monkeypatch.setattr(site.runtime.controls, "read", Mock(side_effect=OperationalError))
        with pytest.raises(OperationalError):
            watch()
        assert not watch.has_verdict()


def test_with_tracking_off_an_alert_says_when_redis_lost_its_data(make_site):
    with make_site(retrykit={"MAIL_ADMINS": True, "TRACK": False}) as site:
        watch = started(site)
        wipe(site), watch()
        send_alerts(site.runtime)
        (message,) = mail.outbox
        assert "A server has lost data: Redis" in message.subject
        for text in (message.body, Person("ada").open("overview/")):
            assert "Redis lost its data between 2" in text
            assert "retrykit cannot list them" in text


def test_without_django_one_alert_says_when_redis_lost_its_data(make_site):
    with make_site(database=None) as site:
        runtime = site.runtime
        watches = [RedisWatch(runtime, lambda: True) for _ in range(2)]
        assert all(watch() for watch in watches * 2)
        assert history(site).losses == ()
        runtime.redis.delete(*runtime.redis.scan_iter(f"{runtime.prefix}:*", 1000))
        assert all(watch() for watch in [RedisWatch(runtime, lambda: False), *watches, *watches])
        (tracker := Tracker(runtime)).look(SOURCES, runtime)
        (alert,) = [alert for state in tracker.states.values() for alert in state.alerts]
        assert (alert.kind, alert.detail[:27]) == ("data_loss", "Redis lost its data between")


def test_a_copy_of_a_postgresql_database(make_site, postgresql_server):
    with make_site(database="postgresql") as site:
        started(site)
        wipe(site), connection.close()
        database = postgresql_server.database(like=site.config["database"]["NAME"])
        with beside(make_site, site, database=database, is_migrated=True) as staging:
            assert cause_at_a_start(staging) == Cause.COPIED
