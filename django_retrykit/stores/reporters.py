"""The workers' and dispatchers' reports on their tracking, as a table."""

from collections.abc import Sequence

from django.db.models import QuerySet

from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.tracked import Reporter
from django_retrykit.models import TrackingReport
from django_retrykit.stores.clock import DatabaseNow
from django_retrykit.stores.unobtrusive import unobtrusively

#: A dead worker's row says for this long that a missing job may have run.
_REMEMBERED_FOR = 7 * 86400


class DatabaseReporters:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.environment, self._leader = alias, scope.environment, f"leader{scope.suffix}"

    @property
    def _all(self) -> QuerySet[TrackingReport]:
        return TrackingReport.objects.using(self.alias)

    def ping(self) -> None:
        self._all.filter(name="").exists()

    def report(
        self, name: str, hostname: str, queues: Sequence[str], ages: tuple[float, float], check_before: int
    ) -> None:
        times = {"written_until": DatabaseNow() - ages[0], "received_until": DatabaseNow() - ages[1]}
        with unobtrusively(self.alias):
            self._put(
                name,
                hostname=hostname[:255],
                queues=list(queues),
                check_before=check_before,
                gone_at=None,
                **times,
            )

    def check_before(self) -> int:
        return self._all.filter(name=self._leader).values_list("check_before", flat=True).first() or 0

    def all(self) -> list[Reporter]:
        own = self._all.filter(environment=self.environment).exclude(name=self._leader)
        return [Reporter(*row) for row in own.values_list(*Reporter._fields)]

    def ask_to_check(self, check_before: int) -> None:
        with unobtrusively(self.alias):
            self._put(self._leader, check_before=check_before)

    def mark_gone(self, name: str) -> None:
        self._all.filter(name=name).update(gone_at=DatabaseNow())

    def remove(self, name: str) -> None:
        self._all.filter(name=name).delete()

    def expired(self) -> QuerySet[TrackingReport]:
        return self._all.filter(gone_at__lt=DatabaseNow() - _REMEMBERED_FOR)

    def _put(self, name: str, **fields: object) -> None:
        if not self._all.filter(name=name).update(**fields):
            row = TrackingReport(name=name, environment=self.environment, **fields)
            self._all.bulk_create([row], ignore_conflicts=True)
