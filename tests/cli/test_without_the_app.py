"""In a project that has not imported its Celery app, nothing acts on the app that Celery makes up."""

import kombu
import pytest
from celery import _state, current_app
from django.contrib.auth.models import User
from django.core import checks
from django.core.management import CommandError, call_command
from django.test import Client
from django.urls import reverse

from celery_retrykit.cli import retrykit
from celery_retrykit.diagnosis import project_app
from django_retrykit.admin.jobs import _PAGES

ADVICE = "from .celery import app as celery_app"


@pytest.fixture
def no_app(local, monkeypatch):
    monkeypatch.setattr(_state, "default_app", None)
    monkeypatch.setattr(_state._tls, "current_app", None)
    # So that a regression cannot reach the default broker either.
    monkeypatch.setattr(kombu.Connection, "__init__", lambda *_, **__: pytest.fail("A broker was used."))


@pytest.mark.parametrize("command", sorted(retrykit.commands))
def test_every_command_refuses(no_app, command):
    with pytest.raises(CommandError, match=ADVICE):
        call_command("retrykit", command)


def test_a_broker_in_the_environment_is_not_the_app(no_app, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "tests.project.settings")
    with pytest.raises(CommandError, match=ADVICE):
        call_command("retrykit", "health")


def test_celerys_own_app_will_do_once_it_is_configured(no_app):
    current_app.conf.broker_url = "memory://"
    assert project_app.is_loaded(current_app)


def test_the_checks_say_so(no_app):
    assert [each.id for each in checks.run_checks(tags=["retrykit"])] == ["retrykit.W003"]


def test_every_page_refuses(no_app):
    pages = [(f"failedjob_{name}", ["1"] * route.count("<")) for route, name, _ in _PAGES]
    pages += [("failedjob_changelist", []), ("failedjob_change", ["1"]), ("overview_changelist", [])]
    addresses, client = (
        [reverse(f"admin:django_retrykit_{name}", args=args) for name, args in pages],
        Client(),
    )
    assert {client.get(address).status_code for address in addresses} == {302}
    client.force_login(User.objects.create_superuser("admin"))
    for address in addresses:
        for response in (client.get(address), client.post(address)):
            assert (response.status_code, ADVICE in response.content.decode()) == (503, True), address
    assert client.get(reverse("admin:index")).status_code == 200
