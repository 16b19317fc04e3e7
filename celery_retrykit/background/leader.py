"""Which process does the work that a deployment needs only once.

Every dispatcher renews its entry in one list, and the one that has been listed the longest leads. An entry expires
by the store's clock. A process that was frozen or cut off for that long is listed again at the end.

Two can believe for a moment that they lead. So each duty of the leader must be safe to do twice.
"""

import time
from collections.abc import Callable, Iterable
from uuid import uuid4

from celery_retrykit.capture import digest
from celery_retrykit.log import logger
from celery_retrykit.outages.reporting import longest_outage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.dispatchers import Dispatcher
from celery_retrykit.stores.notices import Notices
from celery_retrykit.stores.worker_status import WorkerStatus
from celery_retrykit.task.protection import protected_tasks

#: A dead leader is replaced within the sum of these seconds.
RENEW_EVERY, EXPIRES_AFTER = 2.0, 10.0
#: A leader that has been without some server for this long lets the next one try, which may be able to reach it.
STEP_DOWN_AFTER = 30.0


class Election:
    def __init__(
        self,
        runtime: Runtime,
        queues: Callable[[], Iterable[str]] | None = None,
        status: Callable[[], WorkerStatus] | None = None,
        notices: Notices | None = None,
    ) -> None:
        """A worker gives two functions: one names the queues that it reads, and one makes its status."""
        self.runtime, self.queues, self.name = runtime, queues, uuid4().hex
        self.status = status
        self.notices = notices or Notices(runtime.redis, runtime.prefix, runtime.scope.suffix)
        #: As of the last read of the list: who leads each set of tasks, and whether anybody else is listed.
        self.leaders: dict[str, str] = {}
        self.has_followers = False
        self._leads = self._leads_its_tasks = False
        self._valid_until = self._leading_since = 0.0

    def is_leader(self) -> bool:
        return self._leads and time.monotonic() < self._valid_until

    def is_leader_of_its_tasks(self) -> bool:
        """Some duties need a task's code, and workers may have different tasks. Each set of tasks has a leader."""
        return self._leads_its_tasks and time.monotonic() < self._valid_until

    def renew(self) -> None:
        if (store := self.runtime.dispatchers) is None:
            return
        started = time.monotonic()
        if self.is_leader() and min(longest_outage(), started - self._leading_since) > STEP_DOWN_AFTER:
            self.leave()
        tasks = digest(*(task.name for task in protected_tasks(self.runtime.app)))
        own = Dispatcher(self.name, tasks, is_worker=self.queues is not None)
        queues = sorted(self.queues()) if self.queues else []
        store.renew(own, queues, EXPIRES_AFTER, self.status() if self.status else None)
        if not self._follows_others(own):
            self._read(store.live(), own, started)

    def _follows_others(self, own: Dispatcher) -> bool:
        """If every process read the whole list, the cost would grow with the square of their number."""
        notice = self.notices.latest()
        is_led = notice is not None and notice.leaders.get(own.tasks, own.name) != own.name
        return is_led and not (self._leads or self._leads_its_tasks)

    def _read(self, live: list[Dispatcher], own: Dispatcher, started: float) -> None:
        leaders: dict[str, str] = {}
        # Workers come first, since the `dispatch` command may not open a pickle.
        for each in sorted(live, key=lambda each: not each.is_worker):
            leaders.setdefault(each.tasks, each.name)
        if live[:1] == [own] and not self.is_leader():
            self._leading_since = started
            logger.info("This process is now the leader of retrykit's background work")
        self.leaders, self.has_followers, self.notices.leader = leaders, len(live) > 1, next(iter(live), None)
        self._leads, self._leads_its_tasks = live[:1] == [own], leaders.get(own.tasks) == own.name
        self._valid_until = started + EXPIRES_AFTER

    def leave(self) -> None:
        self._leads = self._leads_its_tasks = False
        if self.runtime.dispatchers:
            self.runtime.dispatchers.remove(self.name)
