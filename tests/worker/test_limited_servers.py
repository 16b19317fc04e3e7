"""Servers that are well, but allow less than usual: an old Redis, a hosted one, and few database connections."""

import pymysql
import pytest

from celery_retrykit import waiting_jobs
from celery_retrykit.outages import is_outage
from tests.cli.test_commands import dangers
from tests.project import pool_tasks, tasks
from tests.support import ledger, servers

SINCE_6_2 = ("ZMSCORE", "LMOVE", "BLMOVE")


@pytest.mark.parametrize("database", ["sqlite", None])
def test_an_old_redis_is_given_no_parked_job(make_site, key, database):
    without = [word for command in SINCE_6_2 for word in ("--rename-command", command, "")]
    with servers.Redis(*without) as redis:
        with make_site(redis.url, database, backend=redis.url, retrykit={"PARK_AFTER": "100ms"}) as site:
            worker = site.worker()
            assert site.ended(tasks.play.delay(key, ["later:500ms", "ok"])) == "done"
            assert (ledger.count(key), redis.client.keys("*:parked:*")) == (2, [])
            assert "Parking needs Redis 6.2" in worker.log()
            assert "refuses a command that retrykit needs, so no job is parked there" in dangers()


def test_every_script_names_a_key(make_site, key):
    """ElastiCache Serverless refuses any other."""
    log_everything = ("--appendonly", "yes", "--slowlog-log-slower-than", "0", "--slowlog-max-len", "1000000")
    with servers.Redis(*log_everything) as redis, make_site(redis.url, None, backend=redis.url) as site:
        site.worker()
        result = tasks.play.delay(key, ["later:1h", "giveup"])
        site.until(lambda: [job for job in waiting_jobs() if job.run_now()])
        site.row(result.id)
        assert "refuses" not in dangers()
        commands = [entry[3] for entry in redis.client.execute_command("SLOWLOG", "GET", 1000000)]
        key_counts = {words[2] for words in commands if words[0].upper() in (b"EVAL", b"EVALSHA")}
        assert (len(key_counts) > 1, b"0" in key_counts) == (True, False)


def test_a_worker_fits_in_djangos_pool_of_four_connections(make_site, key):
    options = {"retrykit": {"PARKING": "database"}, "include": ["tests.project.pool_tasks"]}
    with make_site("redis", "postgresql", **options) as site:
        site.config["database"] = site.config["database"] | {
            "OPTIONS": {"pool": True}
        }  # for the worker alone
        worker = site.worker("-P", "solo")
        job = site.job(tasks.play.delay(key, ["fail", "giveup", "ok"]).id)
        assert job.requeue()
        site.row(job.task_id, "resolved")
        site.until(lambda: site.ended(pool_tasks.free_connections.delay()) == 4, 60)
        assert "couldn't get a connection" not in worker.log()


def test_too_many_connections_for_a_mysql_user_is_an_outage():
    with servers.MariaDB("--max-user-connections=1") as server:
        # The code is 1203 for the server's limit, and 1226 for the user's own.
        for code, limit in ((1203, ""), (1226, "WITH MAX_USER_CONNECTIONS 1")):
            server.execute(f"CREATE USER u{code}@localhost {limit}")
            address = {"host": "127.0.0.1", "port": server.port, "user": f"u{code}"}
            with pymysql.connect(**address), pytest.raises(pymysql.OperationalError) as raised:
                pymysql.connect(**address)
            assert (raised.value.args[0], is_outage(raised.value)) == (code, True)
