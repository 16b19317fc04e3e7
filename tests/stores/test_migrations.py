"""`migrate` can be run again, wherever it was interrupted."""

from contextlib import suppress
from itertools import count

import psycopg
import pytest
from django.core.management import call_command
from django.db import OperationalError, connection
from django.db.migrations.executor import MigrationExecutor

from django_retrykit.migrations._resumable import ResumableMigration
from django_retrykit.models import FailedJob, RowTerm
from tests.project import tasks
from tests.support.site import Site, sqlite

pytestmark = pytest.mark.slow
APP = "django_retrykit"


class Interrupted(BaseException):
    pass


@pytest.fixture
def empty(request, tmp_path):
    """empty(kind) is a site whose database has no tables."""

    def make(kind):
        database = (
            sqlite(tmp_path) if kind == "sqlite" else request.getfixturevalue(f"{kind}_server").database()
        )
        return Site(tmp_path, database=database, is_migrated=True)

    return make


def schema():
    look, found = connection.introspection, {}
    with connection.cursor() as cursor:
        for table in look.table_names(cursor):
            columns = [tuple(column) for column in look.get_table_description(cursor, table)]
            found[table] = columns, look.get_constraints(cursor, table)
        if connection.vendor == "postgresql":
            cursor.execute("SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid")
            found["invalid indexes"] = cursor.fetchall()
    return found


def interrupt_before(number):
    writes = count()

    def wrapper(execute, sql, *more):
        if sql.lstrip().startswith(("CREATE", "ALTER", "DROP", "INSERT")) and next(writes) == number:
            raise Interrupted
        return execute(sql, *more)

    return connection.execute_wrapper(wrapper)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb"])
def test_an_interruption_at_each_statement_changes_nothing(empty, kind):
    with empty(kind):
        call_command("migrate", APP, verbosity=0, skip_checks=True)
        expected = schema()
    with empty(kind):
        executor, interruptions = MigrationExecutor(connection), 0
        executor.recorder.ensure_schema()
        for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes(APP)):
            assert isinstance(migration, ResumableMigration)
            before = executor.loader.project_state((APP, migration.name), at_end=False)
            assert before.apps  # rendered once, for all the tries
            for number in count():
                with suppress(Interrupted), interrupt_before(number):
                    executor.apply_migration(before.clone(), migration)
                    break
                interruptions += 1
                connection.close()
        assert interruptions > 50
        assert schema() == expected


def test_an_index_that_a_timeout_left_invalid_is_built_again(empty):
    with empty("postgresql"):
        call_command("migrate", APP, verbosity=0, skip_checks=True)
        expected = schema()
    with empty("postgresql") as site:
        call_command("migrate", APP, "0004", verbosity=0, skip_checks=True)
        database = site.config["database"]
        address = {"host": database["HOST"], "port": database["PORT"], "dbname": database["NAME"]}

        def time_out_the_build(execute, sql, *more):
            if "CONCURRENTLY" not in sql:
                return execute(sql, *more)
            with psycopg.connect(**address, user="postgres") as writer:  # the build waits for it
                writer.execute("DELETE FROM django_retrykit_failedjob")
                connection.connection.execute("SET statement_timeout = '2s'")
                return execute(sql, *more)

        with pytest.raises(OperationalError, match="timeout"), connection.execute_wrapper(time_out_the_build):
            call_command("migrate", APP, verbosity=0, skip_checks=True)
        connection.close()
        assert schema()["invalid indexes"] == [("retrykit_by_part",)]
        call_command("migrate", APP, verbosity=0, skip_checks=True)
        assert schema() == expected


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb"])
def test_terms_that_lead_to_no_row_are_deleted_and_no_more_can_be_left(make_site, key, kind):
    with make_site("memory://", kind):
        tasks.play.apply((key, ["giveup"]), {"order_id": 7})
        terms = RowTerm.objects.count()
        call_command("migrate", APP, "0009", verbosity=0, skip_checks=True)
        RowTerm.objects.bulk_create(RowTerm(job_id=number, digits=1) for number in range(100, 1100))
        call_command("migrate", APP, verbosity=0, skip_checks=True)
        assert RowTerm.objects.count() == terms > 0
        if kind != "sqlite":
            connection.cursor().execute(f"DELETE FROM {FailedJob._meta.db_table}")
            assert not RowTerm.objects.exists()
