"""A foreign key from the terms of the search index to their rows, so that they go when a row is deleted."""

from typing import Any

from django.db import migrations, models

from django_retrykit.migrations._resumable import ResumableMigration

_TERMS, _ROWS = "django_retrykit_rowterm", "django_retrykit_failedjob"
_NAME = "retrykit_terms_of_a_row"
_ADD = f"ALTER TABLE {_TERMS} ADD CONSTRAINT {_NAME} FOREIGN KEY (job_id) REFERENCES {_ROWS} (id) ON DELETE CASCADE"
_PAGE = 900
_HINTS = {"model_name": "rowterm"}


def add_constraint(apps: Any, editor: Any) -> None:
    """Without a check of the terms that exist, since that would hold up writers.

    SQLite would have to copy the table, so it gets no constraint. Django's own cascade does the work there.
    """
    if editor.connection.vendor == "postgresql":
        editor.execute(f"{_ADD} NOT VALID")
    elif editor.connection.vendor == "mysql":
        editor.execute("SET foreign_key_checks = 0")
        try:
            editor.execute(_ADD)
        finally:
            editor.execute("SET foreign_key_checks = 1")


def drop_constraint(apps: Any, editor: Any) -> None:
    if kind := {"postgresql": "CONSTRAINT", "mysql": "FOREIGN KEY"}.get(editor.connection.vendor):
        editor.execute(f"ALTER TABLE {_TERMS} DROP {kind} {_NAME}")


def delete_terms_without_a_row(apps: Any, editor: Any) -> None:
    terms, rows = (
        apps.get_model("django_retrykit", name).objects.using(editor.connection.alias)
        for name in ("RowTerm", "FailedJob")
    )
    last = -1
    while page := set(
        terms.filter(job__gt=last).order_by("job_id").values_list("job", flat=True).distinct()[:_PAGE]
    ):
        last = max(page)
        terms.filter(
            job__in=page - set(rows.filter(pk__in=page).order_by().values_list("pk", flat=True))
        ).delete()


class Migration(ResumableMigration):
    atomic = False
    dependencies = [("django_retrykit", "0009_waits")]

    operations = [
        migrations.SeparateDatabaseAndState(
            database_operations=[migrations.RunPython(add_constraint, drop_constraint, hints=_HINTS)],
            state_operations=[
                migrations.AlterField(
                    "rowterm",
                    "job",
                    models.ForeignKey("django_retrykit.failedjob", models.CASCADE, related_name="+"),
                )
            ],
        ),
        migrations.RunPython(delete_terms_without_a_row, migrations.RunPython.noop, hints=_HINTS),
    ]
