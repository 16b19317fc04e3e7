"""Retrying in place, with no broker: `Retrier` and `@retry`."""
