"""The settings with which the console serves its pages, whatever the project has for its own site."""

import secrets
from pathlib import Path
from typing import Any

from django.conf import global_settings, settings
from django.contrib import admin

ADMIN, OWN = Path(admin.__file__).parent, Path(__file__).parents[1]
#: The settings whose names start so go back to Django's defaults.
_OF_THE_SITE = (
    "CSRF_",
    "SECURE_",
    "SESSION_",
    "USE_X_",
    "X_FRAME_",
    "DATA_UPLOAD_",
    "MESSAGE_",
    "FORM_",
    "FORCE_",
)
_LIBRARIES = {
    "admin_list": "django.contrib.admin.templatetags.admin_list",
    "admin_urls": "django.contrib.admin.templatetags.admin_urls",
    "retrykit": "django_retrykit.templatetags.retrykit",
    **{name: f"django.templatetags.{name}" for name in ("i18n", "l10n", "static")},
}


def for_the_console() -> dict[str, Any]:
    defaults = {name: value for name, value in vars(global_settings).items() if name.startswith(_OF_THE_SITE)}
    templates = {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [OWN / "templates" / "django_retrykit" / "console", OWN / "templates", ADMIN / "templates"],
        "OPTIONS": {
            "libraries": _LIBRARIES,
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
    plain_files = {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"}
    return defaults | {
        "DEBUG": False,
        "ADMINS": [],  # an error here is not one of the project's site
        "SECRET_KEY": secrets.token_urlsafe(50),
        "SECRET_KEY_FALLBACKS": [],
        "ALLOWED_HOSTS": ["127.0.0.1", "localhost", "[::1]"],
        "ROOT_URLCONF": "django_retrykit.console.site",
        "MIDDLEWARE": [
            "django.middleware.security.SecurityMiddleware",
            "django.middleware.clickjacking.XFrameOptionsMiddleware",
            "django_retrykit.console.access.guard",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        # A browser sends a cookie to every port of a host, so the project's own site may see this one.
        "CSRF_COOKIE_NAME": "retrykit_csrftoken",
        "MESSAGE_STORAGE": "django.contrib.messages.storage.cookie.CookieStorage",
        "TEMPLATES": [templates],
        "STATIC_URL": "/static/",
        "STORAGES": settings.STORAGES | {"staticfiles": plain_files},
    }
