import pytest
from django.contrib.auth.models import Permission, User
from django.test import Client

JOBS = "/admin/django_retrykit/failedjob/"


@pytest.fixture
def staff():
    """staff("view", "requeue") is a logged-in client with those permissions on failed jobs."""

    def log_in(*verbs, **options):
        user = User.objects.create_user("-".join(["staff", *verbs]), is_staff=True)
        # Not `set`, which reads and then writes in one transaction. SQLite refuses that while a worker writes.
        user.user_permissions.add(
            *Permission.objects.filter(codename__in=[f"{verb}_failedjob" for verb in verbs])
        )
        client = Client(**options)
        client.force_login(user)
        return client

    return log_in
