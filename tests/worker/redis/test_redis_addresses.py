"""Each way to name a Redis broker also leads retrykit's own client to it."""

import subprocess

import kombu
import pytest
import redis

from tests.project import tasks
from tests.support import ledger, servers
from tests.support.needs import free_port, program
from tests.support.sentinel import Watched

PARKED = {"PARK_AFTER": 0}


def retry_give_up_and_requeue(site, key):
    """With no database, so the wait and the row are both in Redis."""
    job = tasks.play.delay(key, ["fail", "giveup", "ok"])
    assert site.row(job.id).attempts == 2
    assert site.celery("retrykit", "requeue", job.id).process.wait(60) == 0, site.logs()
    site.row(job.id, "resolved")


@pytest.mark.parametrize("way", ["password", "socket", "tls"])
def test_a_broker_with(make_site, tmp_path, key, way):
    port, pem, socket = free_port(), str(tmp_path / "tls.pem"), tmp_path / "s"
    options, url = {
        "password": (
            ["--user", "shop", "on", ">p@ss/", "~*", "&*", "+@all"],
            "redis://shop:p%40ss%2F@{plain}/3",
        ),
        "socket": (["--unixsocket", str(socket)], f"redis+socket://{socket}?virtual_host=3"),
        "tls": (
            [
                "--tls-port",
                str(port),
                "--tls-cert-file",
                pem,
                "--tls-key-file",
                pem,
                "--tls-auth-clients",
                "no",
            ],
            f"rediss://127.0.0.1:{port}/3?ssl_cert_reqs=required&ssl_ca_certs={pem}",
        ),
    }[way]
    if way == "tls":
        make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([program("openssl"), *make.split(), "-keyout", pem, "-out", pem], check=True)
    with servers.Redis(*options) as server, redis.Redis(port=server.port, db=3) as third:
        if way == "password":  # so only the named user can run retrykit's scripts
            third.execute_command("ACL SETUSER default -eval -evalsha")
        with make_site(url.format(plain=f"127.0.0.1:{server.port}"), None, retrykit=PARKED) as site:
            site.worker()
            retry_give_up_and_requeue(site, key)
            assert third.keys(f"{site.runtime.prefix}*")
            assert not server.client.keys()


@pytest.mark.parametrize("park_after", [60, 0])
def test_a_closed_idle_connection_is_no_reason_to_use_the_next_address(
    make_site, redis_server, key, park_after
):
    options = {"backend": redis_server.url, "retrykit": {"PARK_AFTER": park_after}}
    with servers.Redis() as first, servers.Redis() as second:
        with make_site(f"{first.url};{second.url}", None, **options) as site:
            site.worker()
            assert site.ended(tasks.play.delay(f"{key}before", ["fail", "ok"])) == "done"
            job = tasks.play.delay(key, ["gate+fail", "ok"])
            site.until(lambda: ledger.read(key))
            for client in first.client.client_list():
                if client["cmd"] in ("lpush", "evalsha"):
                    first.client.client_kill_filter(_id=client["id"])
            ledger.write(f"{key}.open")
            assert (site.ended(job), second.client.keys()) == ("done", [])


def test_sentinel_through_a_failover(make_site, key):
    with Watched() as watched:
        conf = {"broker_transport_options": watched.options}
        with make_site(watched.url, None, retrykit=PARKED, conf=conf) as site:
            worker = site.worker()
            waiting = tasks.play.delay(f"{key}waiting", ["later:3s", "giveup"])
            site.until(site.runtime.redis_parking.count)
            watched.fail_over()
            assert site.row(waiting.id, timeout=60).reason == "gave_up"
            retry_give_up_and_requeue(site, key)
            assert worker.alive()
            site.runtime.facts.store.put([key], 1, 60)  # a script, on a connection that is kept
            assert watched.primary.client.keys(f"*{key}")


PROVIDED = "redis://127.0.0.1:{}/0?credential_provider=tests.project.credentials.{}"


@pytest.mark.parametrize("where", ["broker", "REDIS_URL"])
def test_a_credential_provider(make_site, key, where):
    if where == "broker" and kombu.VERSION < (5, 6):
        pytest.skip("this kombu has no credential providers")
    with servers.Redis("--user", "shop", "on", ">p@ss/", "~*", "&*", "+@all") as server:
        server.client.execute_command("ACL SETUSER default -eval -evalsha")
        url = PROVIDED.format(server.port, "Shop")
        broker, settings = (url, PARKED) if where == "broker" else ("redis", PARKED | {"REDIS_URL": url})
        with make_site(broker, None, retrykit=settings) as site:
            site.worker()
            retry_give_up_and_requeue(site, key)


@pytest.mark.skipif(kombu.VERSION < (5, 7), reason="this kombu does not sign in again")
def test_the_fetching_connection_signs_in_with_a_new_token(make_site):
    users = [
        word for name in ("old", "new") for word in ("--user", name, "on", ">secret", "~*", "&*", "+@all")
    ]
    with servers.Redis(*users) as server, make_site(PROVIDED.format(server.port, "Rotating"), None) as site:

        def fetchers():
            return {(c["id"], c["user"]) for c in server.client.client_list() if c["cmd"] == "eval"}

        site.worker()
        ((connection, user),) = site.until(fetchers)
        assert user == "old"
        ledger.write("rotate")
        site.until(lambda: fetchers() == {(connection, "new")})
