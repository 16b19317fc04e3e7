"""A pause with no environment holds the jobs of all of them."""

import math
import time

import pytest
import time_machine

from celery_retrykit import pause, resume
from celery_retrykit.messages.compose import compose
from celery_retrykit.operations.controls import pauses
from celery_retrykit.stores.waits import HeldBy, Wait, WaitKind
from celery_retrykit.waiting.parking import park_anywhere
from celery_retrykit.waiting.resuming import Resumes
from tests.operations.privacy.conftest import beside
from tests.project import tasks


def hold(runtime, count):
    for number in range(count):
        held_by = HeldBy(
            "pause play", pauses.find(runtime, "play", None).holder + runtime.scope.suffix, time.time()
        )
        envelope = compose(tasks.play, f"{runtime.scope.environment}{number}", (), {})
        park_anywhere(runtime, envelope, Wait(math.inf, WaitKind.PAUSE, held_by))


@pytest.mark.parametrize("parking", ["redis", "database"])
def test_a_resume_wakes_productions_jobs_though_stagings_stand_before_them(make_site, parking):
    with make_site(retrykit={"PARKING": parking}) as site:
        pause("play")
        (made,) = pauses.pauses(site.runtime)
        for name, count in (("staging", 30), ("production", 5)):
            with beside(site, ENVIRONMENT=name) as other:
                hold(other.runtime, count)
        assert pauses.count_held(site.runtime, made) == 35
        resume("play")
        with beside(site, ENVIRONMENT="production") as production, time_machine.travel(time.time() + 10):
            Resumes(production.runtime)()
        woken = [job.task_id for job in site.runtime.parking[0].waiting() if job.is_released]
        assert woken == [f"production{number}" for number in range(5)]
        assert [pauses.count_held(site.runtime, each) for each in pauses.pauses(site.runtime)] == [30]
