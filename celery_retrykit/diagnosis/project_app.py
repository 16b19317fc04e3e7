"""Whether the project's Celery app is loaded. If it is not, Celery makes up an app that uses amqp://localhost."""

import os

from celery import Celery

HOW_TO_LOAD = (
    "In Django, put `from .celery import app as celery_app` in the `__init__.py` beside your settings. "
    "With the `celery` command, name the app: `celery -A proj retrykit`."
)
NOT_LOADED = "The project's Celery app is not loaded, so its broker and its tasks are unknown."


def is_loaded(app: Celery) -> bool:
    """Celery's stand-in counts if it was configured on purpose, with a `celeryconfig` module for example."""
    if app.main != "default" or app.set_as_current:
        return True
    # A Django project often has CELERY_BROKER_URL in its environment, but that tells nothing of its tasks.
    is_from_django = "DJANGO_SETTINGS_MODULE" in os.environ and "CELERY_BROKER_URL" in os.environ
    has_broker = bool(app.conf.broker_url)  # which also reads any configuration module
    return bool(app.loader.configured or (has_broker and not is_from_django))
