"""Run as a script, it makes a tenant and sends a job from its schema."""

import os
import sys

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.tenants.settings"

import django
from django.db import connection
from tenant_schemas_celery.app import CeleryApp

from tests import project
from tests.support import ledger

app = CeleryApp("tests")
app.conf.update(project.app.conf.changes, include=[])
app.set_default()


@app.task(name="in_schema", autoretry_for=(OSError,), max_retries=1, default_retry_delay=0.05)
def in_schema(key):
    ledger.write(key, schema=connection.schema_name)
    if ledger.count(key) < 3:
        raise OSError("not yet")


if __name__ == "__main__":
    django.setup()
    from django_tenants.utils import schema_context

    from tests.tenants.models import Client

    with connection.schema_editor() as editor:
        editor.create_model(Client)
    Client(schema_name="acme").save(verbosity=0)
    with schema_context("acme"):
        in_schema.apply_async((sys.argv[1],), task_id=sys.argv[1])
