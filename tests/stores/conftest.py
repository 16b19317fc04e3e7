from types import SimpleNamespace

import pytest

from celery_retrykit.stores.memory import MemoryFailures, MemoryMarks, MemoryParking


@pytest.fixture(params=["memory", "redis", "sqlite", "postgresql", "mariadb"])
def stores(request, make_site):
    """Each implementation of the stores, empty."""
    if request.param == "memory":
        yield SimpleNamespace(failures=MemoryFailures(), parking=MemoryParking(), marks=MemoryMarks())
        return
    with make_site(*(("redis", None) if request.param == "redis" else ("memory://", request.param))) as site:
        yield SimpleNamespace(
            failures=site.kit.failures,
            parking=site.kit.parking[0],
            marks=site.kit.marks,
            batches=site.kit.batches,
        )
