"""A worker that imports this follows the moved clock, and does its housekeeping without the hours between."""

import os
import threading
import time

from celery_retrykit.background import duties, scheduler
from tests.month.clock import movable_clock
from tests.month.tasks import register
from tests.project.app import SITE, app

_for_good = movable_clock(SITE["broker"])
_clock = _for_good.__enter__()
_take_turn = scheduler._DutyThread._take_turn


def _follow():
    while True:
        _clock.follow()
        time.sleep(0.05)


def _start():
    threading.Thread(target=_follow, daemon=True).start()


def _without_long_pauses(thread, plan):
    pause, duty = _take_turn(thread, plan), plan.duty
    is_hurried = duty.thread in (duties.HOUSEKEEPING, duties.ALERTS)
    # That one writes a token at each call.
    return min(pause, 0.5) if is_hurried and duty.name != "other deployments" else pause


register(app)
_start()
os.register_at_fork(after_in_child=_start)
scheduler._DutyThread._take_turn = _without_long_pauses
