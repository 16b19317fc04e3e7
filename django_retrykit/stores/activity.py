"""The log of actions as a table."""

import dataclasses
import time
from collections.abc import Callable

from django.db import DatabaseError, transaction
from django.db.models import QuerySet

from celery_retrykit.stores.activity import Action
from django_retrykit.models import LoggedAction
from django_retrykit.stores.failures import ascii_only

_FIELDS = [field.name for field in dataclasses.fields(Action)]
_KEPT_FOR = 90 * 86400.0


class DatabaseActivity:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _actions(self) -> QuerySet[LoggedAction]:
        return LoggedAction.objects.using(self.alias)

    def ping(self) -> None:
        self._actions.filter(pk=0).update(ref="")

    def add(self, action: Action) -> None:
        values = dataclasses.asdict(action)
        try:
            with transaction.atomic(self.alias):
                self._actions.create(**values)
        except (DatabaseError, UnicodeError):  # the table's character set may lack some letter
            with transaction.atomic(self.alias):
                self._actions.create(**ascii_only(values))

    def latest(self, limit: int, ref: str | None = None, before: float | None = None) -> list[Action]:
        given = {name: value for name, value in {"ref": ref, "at__lt": before}.items() if value is not None}
        return [
            Action(**each) for each in self._actions.filter(**given).order_by("-at").values(*_FIELDS)[:limit]
        ]

    def rewrite(self, change: Callable[[Action], Action]) -> int:
        count = 0
        for fields in self._actions.values("pk", *_FIELDS).iterator():
            entry = self._actions.filter(pk=fields.pop("pk"))
            if (new := change(old := Action(**fields))) != old:
                count += entry.update(subject=new.subject, detail=new.detail)
        return count

    def expired(self) -> QuerySet[LoggedAction]:
        return self._actions.filter(at__lt=time.time() - _KEPT_FOR)
