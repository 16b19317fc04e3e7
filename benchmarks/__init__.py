"""Measurements beside stock Celery and other peers. docs/benchmarks.md has the results."""
