"""Django's settings, for the tests and for the workers that they start."""

import json
import os

import django
import pymysql

pymysql.install_as_MySQLdb()

#: What a test has chosen for this process, if it is a worker or a command. See support/site.py.
SITE = json.loads(os.environ.get("RETRYKIT_TEST_SITE", "{}"))

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["127.0.0.1", "testserver"]
USE_TZ = True
TIME_ZONE = "Europe/Berlin"
ROOT_URLCONF = "tests.project.urls"
STATIC_URL = "static/"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS = [
    *(
        f"django.contrib.{app}"
        for app in ("admin", "auth", "contenttypes", "sessions", "messages", "staticfiles")
    ),
    *["django_retrykit"] * (not SITE.get("is_stock")),
    *SITE.get("apps", ()),
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DATABASES = {"default": SITE.get("database") or {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
ADMINS = ["oncall@example.test"] if django.VERSION >= (6, 0) else [("On call", "oncall@example.test")]
if folder := SITE.get("mail_folder"):
    EMAIL_BACKEND, EMAIL_FILE_PATH = "django.core.mail.backends.filebased.EmailBackend", folder
TASKS = SITE.get("django_tasks", {})
RETRYKIT = SITE.get("retrykit", {})
