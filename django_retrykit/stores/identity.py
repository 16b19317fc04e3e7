"""What tells this database from a copy of it. A dump carries none of this."""

import os
from contextlib import suppress

from django.db import DatabaseError, connections

from celery_retrykit.capture import digest
from celery_retrykit.outages import is_outage
from celery_retrykit.stores.continuity import DatabaseIdentity
from django_retrykit.models import Control

# PostgreSQL's answer is the same on a standby. MariaDB's may differ on a replica.
_SQL = {
    "postgresql": (
        "SELECT system_identifier, oid, %s::regclass::oid FROM pg_control_system(), pg_database "
        "WHERE datname = current_database()"
    ),
    "mysql": (
        "SELECT table_schema, UNIX_TIMESTAMP(create_time) FROM information_schema.tables "
        "WHERE table_schema = DATABASE() AND table_name = %s"
    ),
}


class IdentityOfDatabase:
    def __init__(self, alias: str) -> None:
        self.alias, self._is_refused = alias, False

    def ping(self) -> None:
        Control.objects.using(self.alias).filter(kind="").exists()

    def read(self) -> DatabaseIdentity:
        connection = connections[self.alias]
        settings = connection.settings_dict
        if connection.vendor != "sqlite":
            return DatabaseIdentity(self._tables(), digest(str(settings["HOST"]), str(settings["NAME"])))
        path, inode = os.path.realpath(settings["NAME"]), ""
        with suppress(OSError):  # it is in memory
            inode = str(os.stat(path).st_ino)
        return DatabaseIdentity(inode, digest(path), can_fail_over=False)

    def _tables(self) -> str:
        connection = connections[self.alias]
        if self._is_refused or connection.vendor not in _SQL:
            return ""
        try:
            with connection.cursor() as cursor:
                cursor.execute(_SQL[connection.vendor], [Control._meta.db_table])
                return digest(*map(str, cursor.fetchone() or ()))
        except DatabaseError as error:
            if is_outage(error):
                raise
            self._is_refused = True
            return ""
