"""Migrations that can be run again after an interruption, whatever part of their work is done already."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.db import DatabaseError, migrations, transaction

# A duplicate table or index, column, and constraint.
_POSTGRESQL_DUPLICATES = ("42P07", "42701", "42710")
# A duplicate table, column, index, and foreign key.
_MYSQL_DUPLICATES = (1050, 1060, 1061, 1826)


class ResumableMigration(migrations.Migration):
    """Skips each statement that would create a table, column, index or constraint that exists.

    MySQL cannot roll a migration back, and neither can PostgreSQL when it builds an index beside writers. Any
    database can also be interrupted between a migration's commit and Django's record of it.
    """

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if collect_sql:
            return super().apply(project_state, schema_editor, collect_sql)
        connection = schema_editor.connection
        # SQLite changes a table by copying it, which must happen whole or not at all.
        with _atomic_if(connection.vendor == "sqlite", connection):
            with connection.execute_wrapper(_skip_if_done):
                state = super().apply(project_state, schema_editor)
                while schema_editor.deferred_sql:  # the indexes and foreign keys of new tables
                    schema_editor.execute(schema_editor.deferred_sql.pop(0), None)
        return state


class AddIndexBesideWriters(migrations.AddIndex):
    """On PostgreSQL, builds the index concurrently. Its migration needs `atomic = False`."""

    def database_forwards(self, app_label: str, editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if editor.connection.vendor != "postgresql" or editor.connection.in_atomic_block:
            super().database_forwards(app_label, editor, from_state, to_state)
        elif self.allow_migrate_model(editor.connection.alias, model):
            if self._is_invalid(editor.connection):
                editor.remove_index(model, self.index, concurrently=True)
            editor.add_index(model, self.index, concurrently=True)

    def _is_invalid(self, connection: Any) -> bool:
        """An interrupted build leaves an index that no query can use."""
        with connection.cursor() as cursor:
            query = "SELECT 1 FROM pg_index WHERE indexrelid = to_regclass(%s) AND NOT indisvalid"
            cursor.execute(query, [self.index.name])
            return cursor.fetchone() is not None


class RemoveFieldIfPresent(migrations.RemoveField):
    def database_forwards(self, app_label: str, editor: Any, from_state: Any, to_state: Any) -> None:
        model = from_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(editor.connection.alias, model):
            with editor.connection.cursor() as cursor:
                columns = editor.connection.introspection.get_table_description(cursor, model._meta.db_table)
            if any(column.name == self.name for column in columns):
                super().database_forwards(app_label, editor, from_state, to_state)


def _skip_if_done(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
    if not sql.lstrip().startswith(("CREATE ", "ALTER ")):
        return execute(sql, params, many, context)
    connection = context["connection"]
    try:
        # On PostgreSQL, an error ends the transaction unless there is a savepoint.
        with _atomic_if(connection.vendor == "postgresql" and connection.in_atomic_block, connection):
            return execute(sql, params, many, context)
    except DatabaseError as error:
        if not _is_a_duplicate(connection.vendor, error):
            raise
        return None


def _is_a_duplicate(vendor: str, error: DatabaseError) -> bool:
    if vendor == "postgresql":
        return getattr(getattr(error.__cause__, "diag", None), "sqlstate", None) in _POSTGRESQL_DUPLICATES
    if vendor == "mysql":  # MariaDB has no code of its own for a duplicate foreign key
        return error.args[0] in _MYSQL_DUPLICATES or "errno: 121 " in str(error)
    return "already exists" in str(error) or "duplicate column" in str(error)


def _atomic_if(is_needed: bool, connection: Any) -> AbstractContextManager[None]:
    return transaction.atomic(connection.alias) if is_needed else nullcontext()
