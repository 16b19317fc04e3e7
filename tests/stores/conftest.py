from types import SimpleNamespace

import pytest

from celery_retrykit.stores.memory import MemoryFailures
from tests.stores.in_memory import MemoryParking


@pytest.fixture(params=["memory", "redis", "sqlite", "postgresql", "mariadb"])
def stores(request, make_site):
    """Each implementation of the stores, empty."""
    if request.param == "memory":
        yield SimpleNamespace(failures=MemoryFailures(), parking=MemoryParking())
        return
    with make_site(*(("redis", None) if request.param == "redis" else ("memory://", request.param))) as site:
        yield SimpleNamespace(
            failures=site.runtime.failures,
            parking=site.runtime.parking[0],
            batches=site.runtime.batches,
        )
