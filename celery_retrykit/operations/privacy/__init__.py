"""Erasing a person's data, and changing the encryption key."""
