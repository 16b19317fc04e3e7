"""The patches for a worker whose broker is Redis."""
