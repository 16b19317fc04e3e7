"""A worker whose child stops waiting for its first go-ahead at once, and finds it in front of the second."""

from celery_retrykit.worker.prefork import go_ahead

wait, tokens = go_ahead.wait, []


def impatiently(token):
    tokens.append(token)
    return wait(token) if len(tokens) > 1 else ""


go_ahead.wait = impatiently
