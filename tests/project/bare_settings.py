"""A project with no admin, auth, sessions, templates or URLs, and with settings that would break the console."""

from tests.project.settings import DATABASES, RETRYKIT  # noqa: F401

SECRET_KEY = "tests"
INSTALLED_APPS = ["django_retrykit"]
MIDDLEWARE = ["no.such.Middleware"]
ALLOWED_HOSTS = ["*"]
FORCE_SCRIPT_NAME = "/shop"
FORM_RENDERER = "django.forms.renderers.TemplatesSetting"
STATIC_URL = "https://cdn.example.test/"
STORAGES = {"staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.ManifestStaticFilesStorage"}}
CSRF_USE_SESSIONS = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
