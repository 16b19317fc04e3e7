from contextlib import contextmanager

import pytest

from tests.support.site import Site

TASKS = ["tests.project.tasks", "tests.project.private_tasks"]
OLD, NEW = "an old key that is long enough to be one", "a newer key that is long enough to be one"
GUARDS = {
    "breaker": {"key": "email", "min_calls": 2},
    "concurrency": {"limit": 1, "key": "email"},
    "rate": {"limit": "50/s", "key": "email"},
    "idempotency": True,
}
EMAIL = "ada.planted@example.test"


@pytest.fixture(autouse=True)
def _no_other_process_has_a_buffer(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("celery_retrykit.operations.privacy.tracked.WRITES_ARRIVE_IN", 0)


@contextmanager
def beside(site, database=None, **settings):
    """Another process on the same servers, with other settings."""
    config = site.config | {"is_migrated": True, "database": database or site.config["database"]}
    with Site(site.folder, **config | {"retrykit": config["retrykit"] | settings}) as other:
        other.queue = site.queue
        yield other


@pytest.fixture(params=[("redis", "postgresql"), ("redis", None), ("rabbitmq", "mariadb")], ids=str)
def private(request, make_site):
    """private(**settings) is a site that has the private tasks, with guards if it has a Redis."""
    guards = {"guarded_mail": GUARDS} if request.param[0] == "redis" else {}
    return lambda **settings: make_site(*request.param, tasks=TASKS, retrykit={"TASKS": guards, **settings})
