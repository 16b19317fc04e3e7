from django.contrib import admin
from django.urls import path

from tests.project import app as project  # noqa: F401  (makes the Celery app of a web server that a test starts)

urlpatterns = [path("admin/", admin.site.urls)]
