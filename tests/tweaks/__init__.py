"""Modules that a test's worker imports, each to change or to watch one thing inside it."""
