"""For `manage.py`, in a project that imports its Celery app as Celery's manual says."""

from tests.project import app as project  # noqa: F401
from tests.project.settings import *  # noqa: F403
