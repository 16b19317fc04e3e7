"""Once every job that gave up has been requeued, a workflow ends as under stock Celery with no failure.

RETRYKIT_TEST_SEEDS=100:300 runs those seeds in place of the usual few.
"""

import os

import pytest

from tests.support.canvases import Workflow

SEEDS = range(*map(int, os.environ.get("RETRYKIT_TEST_SEEDS", "0:6").split(":")))
INCLUDE = ["tests.project.canvas_tasks"]


class TestWithTheRedisBackend:
    @pytest.fixture(scope="class", params=["sqlite", None])
    @staticmethod
    def site(make_site, request):
        prefix = {"result_backend_transport_options": {"global_keyprefix": f"mending-{request.param}"}}
        with make_site(database=request.param, include=INCLUDE, conf=prefix) as site:
            import tests.project.canvas_tasks  # noqa: F401

            site.worker(concurrency=2)
            yield site

    @pytest.mark.parametrize("seed", SEEDS)
    def test_requeues_complete_any_workflow(self, site, seed):
        def forget():
            client = site.app.backend.client
            for key in client.scan_iter("mending-*", 1000):
                client.delete(key)

        Workflow(site.app, seed + 1000 * (site.runtime.database is None)).check(forget)


def test_with_django_celery_results(make_site):
    with make_site(database="postgresql", apps=["django_celery_results"], include=INCLUDE) as site:
        site.config["backend"] = "django-db"
        assert site.spawn("-m", "django", "migrate").process.wait(120) == 0, site.logs()
        site.worker(concurrency=2)
        person = site.spawn("-m", "tests.support.canvases", *map(str, SEEDS))
        assert person.process.wait(120 * len(SEEDS)) == 0, site.logs()
