import os
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.site import Site, sqlite

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _machine(django_db_blocker, tmp_path_factory):
    """Each Site brings its own database, so pytest-django's is not used."""
    os.environ["RETRYKIT_TEST_LEDGER"] = str(tmp_path_factory.mktemp("ledger"))
    with django_db_blocker.unblock():
        yield


def _shared(server):
    @pytest.fixture(scope="session")
    def fixture():
        with server() as running:
            yield running

    return fixture


redis_server = _shared(servers.Redis)
rabbitmq_server = _shared(servers.RabbitMQ)
postgresql_server = _shared(servers.PostgreSQL)
mariadb_server = _shared(servers.MariaDB)


@pytest.fixture(scope="session")
def make_site(request, tmp_path_factory):
    """make_site(broker, database, **options) gives a Site on the shared servers, to be entered."""

    def make(broker="redis", database="sqlite", **options):
        folder = tmp_path_factory.mktemp("site")
        if database in ("postgresql", "mariadb"):
            database = request.getfixturevalue(f"{database}_server").database()
        elif database == "sqlite":
            database = sqlite(folder) | {"ATOMIC_REQUESTS": True}
        if broker in ("redis", "rabbitmq", "quorum"):
            options.setdefault("backend", request.getfixturevalue("redis_server").url)
            if broker == "quorum":
                options["conf"] = {"task_default_queue_type": "quorum", **options.get("conf", {})}
            broker = request.getfixturevalue("redis_server" if broker == "redis" else "rabbitmq_server").url
        return Site(folder, broker, database=database, **options)

    return make


@pytest.fixture
def local(make_site):
    """A site with no server and no worker: SQLite, and a broker in memory."""
    with make_site("memory://") as site:
        yield site


@pytest.fixture
def key():
    return uuid4().hex
