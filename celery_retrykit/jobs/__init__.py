"""A job between its attempts: its message, sending it on, and its row."""
