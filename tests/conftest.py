import compileall
import gc
import os
import shutil
from contextlib import suppress
from functools import cache
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers, sharing
from tests.support.cluster import Cluster
from tests.support.sentinel import Watched
from tests.support.site import ROOT, Site, sqlite

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONGEST = ("test_chaos.py", "test_main_job.py", "test_crashes.py", "test_at_most_once.py", "test_outages.py")


@pytest.fixture(scope="session", autouse=True)
def _machine(django_db_blocker, tmp_path_factory):
    """Each Site brings its own database, so pytest-django's is not used."""
    os.environ["RETRYKIT_TEST_LEDGER"] = str(tmp_path_factory.mktemp("ledger"))
    with django_db_blocker.unblock():
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/worker"):
            item.add_marker(pytest.mark.slow)
    # The longest files start first, so that a parallel run does not end with one process at work.
    items.sort(key=lambda item: (item.path.name not in LONGEST, not item.get_closest_marker("slow")))


def pytest_collection_finish():
    gc.freeze()  # or else each full collection walks all the tests and all that they have imported


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests
    if not hasattr(config, "workerinput"):
        # With PYTHONDONTWRITEBYTECODE set, each of the tests' workers would compile these again.
        for folder in ("celery_retrykit", "django_retrykit", "tests/project", "tests/support"):
            compileall.compile_dir(ROOT / folder, quiet=2)
        sharing.begin()
        config.add_cleanup(sharing.end)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure that comes only now and then has to be understood from its report."""
    report = yield
    if report.failed:
        report.sections.append(("load", f"{os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"))
        if call.when == "call" and (page := item.funcargs.get("page")):
            with suppress(Exception):
                report.sections.append((page.url, page.inner_text("body", timeout=5000)[:2000]))
    return report


@pytest.fixture(autouse=True)
def _quick_tests_start_no_process(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(
            Site, "spawn", lambda *_: pytest.fail("Mark a test that starts a process as slow.")
        )


@pytest.fixture(autouse=True)
def _patient_sender(request, monkeypatch):
    """A sender gives a server less than a second. On a busy machine, a healthy one can take longer."""
    if not request.node.get_closest_marker("hangs"):
        for name in ("outbox._PING_WITHIN", "outbox._PUBLISH_WITHIN"):
            monkeypatch.setattr(f"celery_retrykit.sending.{name}", 30)
        monkeypatch.setattr("celery_retrykit.messages.publisher._BACKEND_DEADLINE", 30)


def _shared(server):
    return pytest.fixture(scope="session")(lambda: sharing.server(server))


rabbitmq_server = _shared(servers.RabbitMQ)
rabbitmq4_server = _shared(servers.RabbitMQ4)
postgresql_server = _shared(servers.PostgreSQL)
mariadb_server = _shared(servers.MariaDB)
sqs_server = _shared(servers.Moto)


@pytest.fixture(scope="session")
def redis_server():
    """One for each process, since the workers on one Redis put back each other's messages."""
    with servers.Redis() as running:
        yield running


@pytest.fixture(scope="session")
def watched_redis():
    with Watched() as running:
        yield running


@pytest.fixture(scope="session")
def redis_cluster():
    with Cluster() as running:
        yield running


@pytest.fixture(scope="session")
def make_site(request, tmp_path_factory):
    """make_site(broker, database, **options) gives a Site on the shared servers, to be entered."""

    @cache
    def migrated(kind):
        """A database to copy, which is much quicker than to migrate a new one."""
        folder = tmp_path_factory.mktemp("template")
        database = (
            sqlite(folder) if kind == "sqlite" else request.getfixturevalue(f"{kind}_server").database()
        )
        with Site(folder, database=database):
            return database["NAME"]

    def make(broker="redis", database="sqlite", **options):
        folder = tmp_path_factory.mktemp("site")
        options["is_migrated"] = database in ("sqlite", "postgresql")
        if database == "mariadb":
            database = request.getfixturevalue("mariadb_server").database()
        elif database == "postgresql":
            database = request.getfixturevalue("postgresql_server").database(like=migrated("postgresql"))
        elif database == "sqlite":
            database = sqlite(folder) | {"ATOMIC_REQUESTS": True}
            shutil.copy(migrated("sqlite"), database["NAME"])
        if broker == "sentinel":
            watched = request.getfixturevalue("watched_redis")
            options["conf"] = {"broker_transport_options": watched.options, **options.get("conf", {})}
            broker, options["backend"] = watched.url, request.getfixturevalue("redis_server").url
        if broker == "cluster":  # for retrykit's keys, since kombu cannot use one as the broker
            address = {"REDIS_URL": request.getfixturevalue("redis_cluster").url}
            broker, options["retrykit"] = "redis", address | options.get("retrykit", {})
        if broker == "delayed":
            broker, options["queues"], options["is_quorum"] = "rabbitmq", [], True
        if broker == "sqs":
            conf = options.get("conf", {})
            transport = servers.Moto.options(**conf.get("broker_transport_options", {}))
            options["conf"] = conf | {"broker_transport_options": transport}
        if broker in ("redis", "rabbitmq", "quorum", "sqs"):
            options.setdefault("backend", request.getfixturevalue("redis_server").url)
            if broker == "quorum":
                options["conf"] = {"task_default_queue_type": "quorum", **options.get("conf", {})}
            broker = request.getfixturevalue(f"{broker.replace('quorum', 'rabbitmq')}_server").url
        return Site(folder, broker, database=database, quick_pool=True, **options)

    return make


@pytest.fixture
def local(make_site):
    """A site with no server and no worker: SQLite, and a broker in memory."""
    with make_site("memory://") as site:
        yield site


@pytest.fixture
def key():
    return uuid4().hex
