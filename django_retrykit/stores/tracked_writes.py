"""One statement that writes to many tracked jobs, each only if its version is newer. The ORM has no such upsert."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

from celery_retrykit.stores.tracked import STAGES, TRACKED_FORMAT, Write
from django_retrykit.models import TrackedJob, TrackedTerm
from django_retrykit.stores.clock import DatabaseNow
from django_retrykit.stores.tracked_terms import numbers_of, terms_in

#: The characters of a story that are kept, counted from its end.
_LONGEST_STORY = 8000
_COLUMNS = ["format_version", "environment", *("since" if name == "age" else name for name in Write._fields)]
_KEPT_IF_NONE = ("parent_id", "workflow", "workflow_group", "about")
# `version` is last, since MySQL assigns in order.
_IF_NEWER = (
    "task_name",
    "state",
    "since",
    "queue",
    "priority",
    "due",
    "wait",
    "message",
    "worker",
    "version",
)


def upsert(connection: Any, environment: str, writes: Sequence[Write]) -> None:
    writes = sorted(writes)  # in the order of their keys, so that two batches cannot wait for each other
    names = ", ".join(map(connection.ops.quote_name, _COLUMNS))
    table = connection.ops.quote_name(TrackedJob._meta.db_table)
    rows, values = _rows(connection, table, [(TRACKED_FORMAT, environment, *write) for write in writes])
    records = f"INSERT INTO {table} ({names}) {rows} {_on_conflict(connection, table)}"
    with connection.cursor() as cursor:
        if not (terms := _insert_terms(connection, writes)):
            cursor.execute(records, values)
        elif connection.vendor == "postgresql":
            cursor.execute(f"WITH terms AS ({terms}) {records}", values)
        elif getattr(connection, "mysql_is_mariadb", False):
            cursor.execute(f"BEGIN NOT ATOMIC {records}; {terms}; END", values)
        else:
            cursor.execute(records, values)
            cursor.execute(terms)


def _rows(connection: Any, table: str, rows: list[tuple[Any, ...]]) -> tuple[str, list[Any]]:
    """The SQL that gives these rows, and its parameters."""
    now = DatabaseNow().as_sql(None, connection)[0]
    if connection.vendor != "postgresql":
        row = f"({', '.join(f'{now} - %s' if name == 'since' else '%s' for name in _COLUMNS)})"
        return f"VALUES {', '.join([row] * len(rows))}", list(chain(*rows))
    # As one parameter, since psycopg takes longer to find thousands of placeholders than the rest of a job's write.
    columns = ", ".join(f"{now} - since" if name == "since" else f'"{name}"' for name in _COLUMNS)
    data = json.dumps(
        [dict(zip(_COLUMNS, row, strict=True)) for row in rows], default=lambda data: rf"\x{data.hex()}"
    )
    return f"SELECT {columns} FROM json_populate_recordset(NULL::{table}, %s::json)", [data]


def _insert_terms(connection: Any, writes: Sequence[Write]) -> str:
    """Empty if there are none. The values are numbers and hex digits, and may be more than can be parameters."""
    rows = ", ".join(
        f"('{write.key}', {number}, {write.version // STAGES})"
        for write in writes
        for number in numbers_of(terms_in(write.about))
    )
    quote = connection.ops.quote_name
    into = f"INTO {quote(TrackedTerm._meta.db_table)} (job, digits, {quote('sequence')}) VALUES {rows}"
    if connection.vendor == "mysql":
        return rows and f"INSERT {into} ON DUPLICATE KEY UPDATE job = job"
    return rows and f"INSERT {into} ON CONFLICT DO NOTHING"


def _on_conflict(connection: Any, table: str) -> str:
    quote, is_mysql = connection.ops.quote_name, connection.vendor == "mysql"
    old = {name: f"{table}.{quote(name)}" for name in _COLUMNS}
    new = {name: f"VALUES({quote(name)})" if is_mysql else f"excluded.{quote(name)}" for name in _COLUMNS}
    story = f"CONCAT({old['story']}, {new['story']})" if is_mysql else f"{old['story']} || {new['story']}"
    end_of = "substr({}, -{})" if connection.vendor == "sqlite" else "RIGHT({}, {})"
    # A message that is published twice has been queued since the first time.
    is_same = f"{new['version']} = {old['version']} AND {new['state']} <> 'queued'"
    is_newer = f"{new['version']} > {old['version']} OR ({is_same})"
    # An empty `about` was erased, or is not to be kept. A write that comes late must not fill it in again.
    stays_empty = f"{old['about']} = '' AND {new['version']} <= {old['version']}"
    changes = {
        "story": end_of.format(story, _LONGEST_STORY),
        "arrived": f"COALESCE({new['arrived']}, {old['arrived']})",
        **{
            name: f"CASE WHEN {stays_empty} THEN {old[name]} ELSE COALESCE({new[name]}, {old[name]}) END"
            for name in _KEPT_IF_NONE
        },
        **{name: f"CASE WHEN {is_newer} THEN {new[name]} ELSE {old[name]} END" for name in _IF_NEWER},
    }
    start = "ON DUPLICATE KEY UPDATE" if is_mysql else f"ON CONFLICT ({quote('key')}) DO UPDATE SET"
    return f"{start} {', '.join(f'{quote(name)} = {value}' for name, value in changes.items())}"
