"""Everything that touches the inside of a Celery worker or of kombu.

Each private name that is used here has a test in tests/worker/test_private_parts.py.
"""
