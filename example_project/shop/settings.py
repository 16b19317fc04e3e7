"""demo.py sets the environment variables that these settings read."""

import os
import secrets
from pathlib import Path

RETRYKIT = {
    "OUTBOX": ["shop.tasks.charge", "shop.tasks.fetch_label"],
    "POLICIES": {
        "default": {"max_attempts": 10},
        # Far shorter than a real shop's, so that jobs give up while you watch.
        "webhooks": {
            "max_attempts": 3,
            "backoff": {"type": "exponential", "initial": "1s", "max": "5s"},
            "retry_on": ["requests.RequestException"],
            "retry_on_status": [408, 429, "5xx"],
            "rules": [{"status": 410, "action": "discard"}],
        },
        "warehouse": {
            "extends": "webhooks",
            "max_attempts": 8,
            "breaker": {"key": "partner", "window": 10, "min_calls": 5, "open_for": "5s"},
            "concurrency": {"limit": 2},
            "rate": "50/s",
        },
        "self-clearing": {
            "extends": "webhooks",
            "max_attempts": 2,
            "label": "partner",
            "auto_requeue": {"rate": 17},  # a little under what the partner takes
        },
        "payments": {
            "max_attempts": 4,
            "backoff": ["1s", "5s", "15s"],
            "never_retry_on": ["shop.tasks.CardDeclined"],
            "idempotency": {"key": "order_id"},
            "budget": {"ratio": 0.2},
        },
    },
    "TASKS": {"shop.tasks.reserve_*": "warehouse", "shop.tasks.send_invoice": "self-clearing"},
    "LISTENERS": ["shop.listeners.Narrator"],
    "KEY_PREFIX": f"retrykit:{os.environ.get('SHOP_QUEUE', 'shop')}",
}

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0")
CELERY_RESULT_BACKEND = CELERY_BROKER_URL  # a chord needs one
CELERY_TASK_IGNORE_RESULT = True
CELERY_TASK_DEFAULT_QUEUE = os.environ.get("SHOP_QUEUE", "shop")

PARTNER_URL = os.environ.get("SHOP_PARTNER_URL", "http://127.0.0.1:8001")
DATA = Path(os.environ.get("SHOP_DATA", Path(__file__).parents[1]))

SECRET_KEY = os.environ.get("SHOP_SECRET_KEY") or secrets.token_urlsafe()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA / "shop.sqlite3",
        "OPTIONS": {
            "timeout": 20,
            "transaction_mode": "IMMEDIATE",
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        },
    }
}
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_retrykit",
    "shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
