import pytest

from celery_retrykit.stores.tracked import record_key


def record_of(site, result):
    runtime = site.runtime
    return next(
        iter(runtime.database.tracked.look_up([record_key(result.id, runtime.scope.environment)], True)), None
    )


@pytest.fixture
def reaches():
    """reaches(site, result, state) waits until the job's record is in that state, and returns the record."""

    def wait(site, result, state, timeout=30):
        try:
            return until_then(site, result, state, timeout)
        except AssertionError as error:
            raise AssertionError(
                f"It is not {state}: {record_of(site, result)}; {site.rows(result.id)}"
            ) from error

    def until_then(site, result, state, timeout):
        return site.until(
            lambda: (found := record_of(site, result)) and found.state == state and found, timeout
        )

    return wait
