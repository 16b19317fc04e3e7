import pytest

from tests.project import tasks


@pytest.mark.parametrize(("pool", "is_frozen"), [("prefork", True), ("solo", False)])
def test_only_a_worker_that_forks_sets_its_imports_aside(make_site, pool, is_frozen):
    with make_site("redis") as site:
        site.worker("-P", pool)
        assert (site.ended(tasks.count_frozen_objects.delay()) > 10_000) == is_frozen
