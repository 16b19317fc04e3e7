import pytest
from django.db import connection

from tests.project import tasks
from tests.support import servers

pytestmark = pytest.mark.slow

LEADS = "is now the leader"


def test_the_lead_passes_on_after_a_kill_and_after_a_stop(make_site, key):
    def prunes():
        row = site.job(tasks.play.apply((key, ["giveup"])).id)
        row.discard()
        return site.until(lambda: site.rows() == [], 60)

    with make_site(retrykit={"RETENTION": "1s"}) as site:
        first = site.worker().wait_for(LEADS)
        second = site.worker()
        site.until(lambda: len(site.runtime.dispatchers.live()) == 2)
        first.kill()
        second.wait_for(LEADS)
        command = site.celery("retrykit", "dispatch")
        assert prunes()
        command.wait_for("Dispatching")
        second.stop()
        assert [each.is_worker for each in site.runtime.dispatchers.live()] in ([False], [])
        assert prunes()


def said_of(worker, server):
    lines = (line for line in worker.log().splitlines() if "WARNING/MainProcess" in line)
    words = (line.partition("] ")[2].partition(" (")[0] for line in lines)
    return [
        each for each in words if server in each or ("Cannot" in each and not each.endswith("goes on trying"))
    ]


def test_each_outage_gets_two_warnings_and_a_frozen_database_stops_nothing_in_redis(make_site, key):
    def beats():
        return sum(map(int, redis.client.hvals(site.runtime.workers.key)))

    with (
        servers.PostgreSQL() as database,
        servers.Redis() as redis,
        make_site("redis", database.database(), retrykit={"REDIS_URL": redis.url, "PARK_AFTER": 0}) as site,
    ):
        worker = site.worker().wait_for(LEADS)
        with database.frozen():
            worker.wait_for("Cannot use the database")
            before = beats()
            assert site.ended(tasks.play.delay(key, ["later:1s", "ok"])) == "done"
            site.until(lambda: beats() >= before + 2)
        for server in (database, redis):
            server.stop()
        connection.close()
        worker.wait_for("Cannot use Redis")
        assert site.ended(tasks.play.delay(f"{key}meanwhile", ["sleep:2+ok"])) == "done"
        for server in (database, redis):
            server.start()
        for name in ("the database", "Redis"):
            pair = [
                f"Cannot use {name}; retrykit goes on trying",
                f"The outage is over: {name} answers again",
            ]
            site.until(lambda name=name, pair=pair: said_of(worker, name)[-1] == pair[1], 60)
            # On a slow machine, a server may seem to hang at some other time too.
            assert (said := said_of(worker, name)) == (pair * len(said))[: len(said)]
