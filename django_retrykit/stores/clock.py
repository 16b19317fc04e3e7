"""The database's own clock, on which all processes agree."""

import time
from typing import Any

from django.db import connections
from django.db.models import Expression, FloatField

# None of these depends on the session's time zone, or stands still during a transaction.
_SQL = {
    "postgresql": "CAST(EXTRACT(EPOCH FROM STATEMENT_TIMESTAMP()) AS double precision)",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}


class DatabaseNow(Expression):
    """In seconds since the epoch. On a database that is not listed above, it is the time of this process."""

    output_field = FloatField()

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        return _SQL.get(connection.vendor, repr(time.time())), ()


def database_time(alias: str) -> float:
    with connections[alias].cursor() as cursor:
        cursor.execute(f"SELECT {DatabaseNow().as_sql(None, connections[alias])[0]}")
        return float(cursor.fetchone()[0])
