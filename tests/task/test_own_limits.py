"""What is said of a task is what will happen to it."""

import re

from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

from celery_retrykit import RetryTask
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.diagnosis.coverage import coverage
from celery_retrykit.testing import run_task

OPTIONS = {"base": RetryTask, "policy": {"max_attempts": 2, "backoff": 0}, "shared": False, "lazy": False}


def test_a_projects_task_may_have_a_name_like_celerys(local):
    @local.app.task(name="celery.ping", **OPTIONS)
    def ping():
        raise OSError

    assert problems(local.app) == []
    assert run_task(ping).attempts == 2
    assert [each.task for each in coverage(local.app) if each.task.startswith("celery.")] == ["celery.ping"]


def test_max_retries_in_a_call_is_the_limit_that_is_shown(local, caplog):
    @local.app.task(name="insists", bind=True, **OPTIONS)
    def insists(self, fails_at=None):
        if self.request.retries == fails_at:
            raise OSError
        raise self.retry(max_retries=5)

    assert run_task(insists).attempts == 6
    assert re.findall(r"attempt (.*?) failed", caplog.text) == [f"{n} of 6" for n in range(1, 7)]
    caplog.clear()
    assert run_task(insists, 2).attempts == 3
    assert re.findall(r"attempt (.*?) failed", caplog.text) == ["1 of 6", "2 of 6", "3"]

    words = "it calls retry(max_retries=5), the limit is 6 attempts instead"
    assert words in next(each.on_failure for each in coverage(local.app) if each.task == "insists")
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    page = client.get(reverse("admin:django_retrykit_failedjob_policies")).content.decode()
    assert words in page
    assert "Overridden" not in page
