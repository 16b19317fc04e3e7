"""The short form of the benchmark `month`."""

from functools import partial

import pytest

from django_retrykit.models import FailedJob
from tests.month.simulation import DAY, busy_site
from tests.support.needs import until

#: What a site with two workers has even if it has never had a job.
FIXED = {
    *("Control", "LiveDispatcher", "Mark", "TrackingReport"),
    *(
        f"retrykit:app:{name}"
        for name in ("connected:*", "consumers", "deployments:1", "marker:1:*", "workers")
    ),
}
OF_FAILED_JOBS = {"FailedJob", "Incident", "ProgressEntry", "RowTerm"}


@pytest.mark.slow
def test_in_time_nothing_is_left_but_the_failed_jobs_that_nobody_has_dealt_with(make_site):
    def is_left(*names):
        sizes = {name: size for name, size in site.sizes().items() if not name.startswith("_kombu")}
        looks.append(sizes)
        return sizes.keys() - FIXED == set(names) and all(sizes.get(name, 0) <= 4 for name in FIXED)

    def time_leaves(*names):
        """A row is deleted first, and what belongs to it at a later look."""
        for _ in range(2):
            site.pass_time(100 * DAY)
            site.settled_sizes()
        return until(lambda: is_left(*names), 30, lambda: looks[-1])

    with busy_site(partial(make_site, database="postgresql")) as site:
        looks = []
        site.spend_a_day(customers=3)
        site.deploy(kills=False)
        site.spend_a_day(customers=3)
        assert time_leaves(*OF_FAILED_JOBS)
        assert FailedJob.objects.filter(exception_message="leave").discard() == looks[-1]["FailedJob"] == 6
        assert time_leaves()
