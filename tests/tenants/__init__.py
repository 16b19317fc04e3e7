"""A project on django-tenants and tenant-schemas-celery: `celery -A tests.tenants.project`."""
