"""An idle worker on Redis is woken for any of its queues, and polls where Redis will not wake it."""

import pytest

from tests.project import tasks
from tests.support import servers

QUEUES = ["one", "two", "three"]


@pytest.fixture
def redis():
    with servers.Redis() as running:
        yield running


def listeners(redis):
    return [client for client in redis.client.client_list() if "t" in client["flags"]]


def runs_jobs_of_every_list(site):
    for number, queue in enumerate(QUEUES * 2):
        assert site.ended(tasks.plain.apply_async((number,), queue=queue, priority=2 * number)) == number


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_it_needs_no_poll_and_outlives_its_connection(make_site, redis_server, redis, pool):
    options = {"broker_transport_options": {"global_keyprefix": "shared:"}}
    with make_site(
        redis.url, backend=redis_server.url, conf=options, include=["tests.tweaks.never_looks"]
    ) as site:
        worker = site.worker("-P", pool, queues=QUEUES)
        runs_jobs_of_every_list(site)
        assert "cmdstat_blmove" not in redis.client.info("commandstats")
        redis.client.client_kill_filter(_id=site.until(lambda: listeners(redis))[0]["id"])
        runs_jobs_of_every_list(site)
        assert (
            len(site.until(lambda: listeners(redis))),
            worker.log().count("Connection to broker lost"),
        ) == (
            1,
            0,
        )


def test_without_the_command_it_polls(make_site, redis_server, redis):
    redis.client.execute_command("ACL SETUSER default -client|tracking")
    with make_site(redis.url, backend=redis_server.url) as site:
        worker = site.worker(queues=QUEUES)
        runs_jobs_of_every_list(site)
        assert (listeners(redis), worker.log().count("This worker polls Redis")) == ([], 1)


def test_what_the_manual_says_to_allow_is_enough(make_site, redis_server, redis):
    rules = "resetchannels &/0.celery.pidbox -client +client|id +client|tracking &__redis__:invalidate"
    redis.client.execute_command(f"ACL SETUSER default {rules}")
    with make_site(redis.url, backend=redis_server.url, include=["tests.tweaks.never_looks"]) as site:
        site.worker(queues=QUEUES)
        runs_jobs_of_every_list(site)
        assert "cmdstat_blmove" not in redis.client.info("commandstats")


def test_a_queue_that_is_added_later(make_site, redis_server, redis):
    with make_site(redis.url, backend=redis_server.url, include=["tests.tweaks.never_looks"]) as site:
        site.worker()
        site.until(lambda: listeners(redis))
        site.app.control.add_consumer("later", reply=True, limit=1, timeout=10)
        assert site.ended(tasks.plain.apply_async((1,), queue="later")) == 1


@pytest.mark.parametrize("parking", ["redis", "database"])
def test_a_dispatcher_is_woken_for_a_short_wait(make_site, key, parking):
    settings = {"PARK_AFTER": 0, "PARKING": parking}
    with make_site(retrykit=settings, include=["tests.tweaks.never_looks"]) as site:
        site.worker()
        assert site.ended(tasks.play.delay(key, ["fail", "fail", "ok"])) == "done"
