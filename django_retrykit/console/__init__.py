"""The admin's pages as a server of their own, for `retrykit console`."""
