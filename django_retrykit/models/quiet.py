"""How retrykit reads and writes its own tables without disturbing the project whose database it shares."""

from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

from django.db import connections, models, transaction
from django.db.models import sql
from django.db.models.deletion import Collector, get_candidate_relations_to_delete

M = TypeVar("M", bound=models.Model)


class _LockingQuery(sql.Query):
    def get_compiler(self, using: str | None = None, connection: Any = None, elide_empty: bool = True) -> Any:
        """Django calls this for each read. A write has another class of query."""
        if using and (own := connections[using]).vendor == "sqlite" and own.in_atomic_block:
            assert self.model
            table = own.ops.quote_name(self.model._meta.db_table)
            # The lock is refused if the transaction has read already and another is writing. The read still works.
            with suppress(own.Database.Error):  # type: ignore[attr-defined]
                own.connection.execute(f"DELETE FROM {table} WHERE 0")
        return super().get_compiler(using, connection, elide_empty)


class LockingQuerySet(models.QuerySet[M]):
    """In a transaction on SQLite, it takes the write lock before it reads.

    SQLite lets a transaction wait for that lock only if it has read nothing yet. Most of retrykit's reads are
    followed by a write, which would otherwise fail at once with "database is locked" whenever a worker is writing.
    """

    def __init__(self, model: Any = None, query: Any = None, using: str | None = None, hints: Any = None):
        super().__init__(model, query or _LockingQuery(model), using, hints)


class QuietQuerySet(LockingQuerySet[M]):
    """For housekeeping. It sends no model signals, and it deletes by its whole condition in one statement.

    If any receiver listens to deletions, Django selects the rows first and then deletes them by primary key alone.
    That would remove a row which another process has replaced in between, such as a job that is parked again.
    """

    def create(self, **values: Any) -> M:
        """On MySQL, the object does not get its automatic primary key."""
        return self.bulk_create([self.model(**values)])[0]

    def delete(self) -> tuple[int, dict[str, int]]:
        """The caller first deletes what refers to these rows in retrykit's other tables."""
        rows: Any = self.order_by()
        self._release_references()
        with transaction.mark_for_rollback_on_error(self.db):
            count = rows._raw_delete(self.db) or 0
        return count, {self.model._meta.label: count}

    def _release_references(self) -> None:
        """If one of the project's models has a foreign key to these rows, do what its `on_delete` says."""
        own: Any = self.model._meta
        relations: Any = get_candidate_relations_to_delete(own)
        if any(each.related_model._meta.app_label != own.app_label for each in relations):
            collector: Any = Collector(self.db)
            collector.collect(list(self.only("pk")))
            collector.data.pop(self.model, None)
            collector.delete()


class QuietModel(models.Model):
    """A table that only retrykit writes."""

    objects: ClassVar["models.Manager[Self]"] = QuietQuerySet.as_manager()

    class Meta:
        abstract = True
