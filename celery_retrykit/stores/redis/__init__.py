"""The stores, in Redis."""
