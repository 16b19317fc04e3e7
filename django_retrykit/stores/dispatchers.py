"""The list of live dispatchers, as a table."""

from collections.abc import Sequence

from django.db.models import QuerySet

from celery_retrykit.stores.dispatchers import Dispatcher
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.worker_status import WorkerStatus, dump_status, load_statuses
from django_retrykit.models import LiveDispatcher
from django_retrykit.stores.clock import DatabaseNow


class DatabaseDispatchers:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.environment = alias, scope.suffix

    @property
    def _all(self) -> QuerySet[LiveDispatcher]:
        return LiveDispatcher.objects.using(self.alias)

    @property
    def _live(self) -> QuerySet[LiveDispatcher]:
        return self._all.filter(environment=self.environment, expires__gt=DatabaseNow())

    def ping(self) -> None:
        self._all.filter(name="").update(expires=0)

    def renew(
        self,
        dispatcher: Dispatcher,
        queues: Sequence[str],
        seconds: float,
        status: WorkerStatus | None = None,
    ) -> None:
        fields = dispatcher._asdict() | {"queues": list(queues), "expires": DatabaseNow() + seconds}
        fields["status"] = status and dump_status(status)
        if not self._live.filter(name=fields.pop("name")).update(**fields):
            self.remove(dispatcher.name)
            self._all.create(
                name=dispatcher.name, environment=self.environment, since=DatabaseNow(), **fields
            )

    def live(self) -> list[Dispatcher]:
        rows = self._live.order_by("since", "name").values_list("name", "tasks", "is_worker")
        return [Dispatcher(*row) for row in rows]

    def queues(self) -> set[str]:
        return {queue for queues in self._live.values_list("queues", flat=True) for queue in queues}

    def workers(self) -> list[WorkerStatus]:
        return load_statuses(list(self._live.values_list("status", flat=True)))

    def remove(self, name: str) -> None:
        self._all.filter(name=name).delete()

    def expired(self) -> QuerySet[LiveDispatcher]:
        return self._all.filter(expires__lte=DatabaseNow())
