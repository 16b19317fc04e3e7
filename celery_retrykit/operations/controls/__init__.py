"""Changing a running system: pauses, overrides and breakers."""
