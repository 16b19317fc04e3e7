"""Every use of the inside of Celery or kombu. `patches` has the list; each patch has a module of its own."""
