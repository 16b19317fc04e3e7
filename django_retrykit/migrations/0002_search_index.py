"""On PostgreSQL, a trigram index for the admin's search. Without it, search works but reads every row."""

import warnings
from typing import Any

from django.db import DatabaseError, migrations, transaction

from celery_retrykit.outages import is_outage
from django_retrykit.migrations._resumable import ResumableMigration

CREATE = """
CREATE INDEX retrykit_search ON django_retrykit_failedjob USING gin (
    UPPER(task_name || ' ' || task_id || ' ' || exception_type || ' ' || exception_message) gin_trgm_ops
)
"""


def create(apps: Any, editor: Any) -> None:
    if editor.connection.vendor != "postgresql":
        return
    try:
        with transaction.atomic(editor.connection.alias):
            editor.execute("CREATE EXTENSION IF NOT EXISTS pg_trgm")
            editor.execute(CREATE)
    except DatabaseError as error:
        if is_outage(error):  # an interruption, after which `migrate` is run again
            raise
        warnings.warn(
            f"Searching failed jobs will be slow in a large table, for want of pg_trgm: {error}", stacklevel=1
        )


def drop(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute("DROP INDEX IF EXISTS retrykit_search")


class Migration(ResumableMigration):
    dependencies = [("django_retrykit", "0001_initial")]
    operations = [migrations.RunPython(create, drop, hints={"model_name": "failedjob"})]
