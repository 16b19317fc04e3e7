"""The patches for the prefork pool."""
