"""An outage is logged twice in each process: when a server stops answering, and when it answers again."""

import time
from dataclasses import dataclass, field
from types import TracebackType

import redis

from celery_retrykit.log import error_line, logger, warn_rarely
from celery_retrykit.outages import is_outage

REDIS, DATABASE = "Redis", "the database"
#: A server is back if it answers when no call has failed for this long. One of its tables may be locked, or it may
#: refuse only writes, so an answer alone says too little.
BACK_AFTER = 5.0
#: A process that has not needed the server for this long cannot know whether a new failure is the same outage.
_FORGET_AFTER = 600.0


@dataclass
class _Outage:
    began: float
    last_failure: float
    consequences: set[str] = field(default_factory=set)


_outages: dict[str, _Outage] = {}


class unless_down:
    """If a server is down, leave this block, log that, and go on after it. Any other error is raised.

        with unless_down("Cannot note a success"):
            ...

    The outage gets one warning, however many blocks it stops. `consequence` is logged once, at the level INFO.
    """

    def __init__(self, consequence: str) -> None:
        self.consequence = consequence

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not is_outage(error):
            return False
        report_outage(error, self.consequence)
        return True


def report_outage(error: BaseException, consequence: str, is_worth_a_line: bool = True) -> None:
    """What `unless_down` does, for a caller that has caught the error itself."""
    if (server := server_of(error)) is None:
        warn_rarely(consequence, error)
        return
    now = time.monotonic()
    new = _Outage(now, now)
    outage = _outages.setdefault(server, new)
    if outage is new or now - outage.last_failure > _FORGET_AFTER:
        logger.warning("Cannot use %s; retrykit goes on trying (%s)", server, error_line(error))
        outage.began = now
    outage.last_failure = now
    if is_worth_a_line and consequence not in outage.consequences:
        outage.consequences.add(consequence)
        logger.info("%s", consequence)


def report_answer(server: str) -> None:
    outage = _outages.get(server)
    if outage and time.monotonic() - outage.last_failure >= BACK_AFTER and _outages.pop(server, None):
        logger.warning("The outage is over: %s answers again", server)


def longest_outage() -> float:
    """For how many seconds some server has been down, of those that are still failing."""
    now = time.monotonic()
    going_on = (each for each in list(_outages.values()) if now - each.last_failure < BACK_AFTER)
    return max((now - each.began for each in going_on), default=0.0)


def blame(server: str, error: BaseException) -> None:
    """Say which server an error is from, since a timeout or a lost connection does not tell."""
    vars(error).setdefault("retrykit_server", server)


def server_of(error: BaseException) -> str | None:
    for each in filter(None, (error.__cause__, error)):
        if isinstance(each, redis.RedisError):
            return REDIS
        if type(each).__module__.startswith("django.db"):
            return DATABASE
        if server := getattr(each, "retrykit_server", None):
            return str(server)
    return None


def report_failure(consequence: str, error: Exception, is_worth_a_line: bool = True) -> None:
    """For code that must go on whatever the error is, such as the last line that keeps a job from being lost."""
    if is_outage(error):
        report_outage(error, consequence, is_worth_a_line)
    else:
        warn_rarely(consequence, error)
