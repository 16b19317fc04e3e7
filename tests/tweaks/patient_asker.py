"""A worker that waits for another's answer however slow the machine is, and goes on as soon as it has one."""

from celery.app.control import Control

broadcast = Control.broadcast
Control.broadcast = lambda *args, **options: broadcast(*args, **options | {"timeout": 50, "limit": 1})
