from typing import Any

from celery import current_app, signals
from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed

from celery_retrykit.caller import sends
from celery_retrykit.runtime import use_database
from celery_retrykit.task.plain import follow_settings
from celery_retrykit.task.protection import install
from django_retrykit.checks import find_django_tasks


class RetrykitConfig(AppConfig):
    name = "django_retrykit"
    verbose_name = "Retrykit"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_retrykit.checks import check_retrykit
        from django_retrykit.stores import DjangoDatabase

        use_database(DjangoDatabase)
        sends.intercept()
        checks.register(check_retrykit, "retrykit")
        signals.worker_init.connect(_install)
        setting_changed.connect(_follow)


def _install(sender: Any, **_: Any) -> None:
    """Also in a worker that has no RetryTask left, whose old messages still need their rows."""
    install(sender.app)
    find_django_tasks()


def _follow(setting: str, **_: Any) -> None:
    if setting == "RETRYKIT":
        follow_settings(current_app)
