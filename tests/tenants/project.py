"""Run as a script, it makes two tenants and sends jobs from their schemas."""

import os
import sys

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.tenants.settings"

import django
from django.db import connection
from tenant_schemas_celery.app import CeleryApp
from tenant_schemas_celery.task import TenantTask

from celery_retrykit import RetryTask, durable
from tests.project import app as project
from tests.support import ledger

app = CeleryApp("tests")
app.conf.update(project.app.conf.changes, include=[])
app.set_default()


@app.task(name="in_schema", autoretry_for=(OSError,), max_retries=1, default_retry_delay=0.05)
def in_schema(key):
    ledger.write(key, schema=connection.schema_name)
    if ledger.count(key) < 3:
        raise OSError("not yet")


def note_schema(key):
    ledger.write(key, schema=connection.schema_name)


unique, idempotent = (app.task(name=f"{kind}_in_schema")(note_schema) for kind in ("unique", "idempotent"))


class TenantRetryTask(RetryTask, TenantTask):
    pass


@durable(first_sync_call=False, base=TenantRetryTask, name="durable_in_schema")
def durable_in_schema(key):
    note_schema(key)


if __name__ == "__main__":
    django.setup()
    from django_tenants.utils import schema_context

    from tests.tenants.models import Client

    with connection.schema_editor() as editor:
        editor.create_model(Client)
    for schema in ("acme", "globex"):
        Client(schema_name=schema).save(verbosity=0)
        with schema_context(schema):
            durable_in_schema(sys.argv[1] + "durable_in_schema")
            for task in (unique, idempotent) * 2:
                task.delay(sys.argv[1] + task.name)
    with schema_context("acme"):
        in_schema.apply_async((sys.argv[1],), task_id=sys.argv[1])
