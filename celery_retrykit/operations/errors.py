"""How an operation refuses."""


class RequeueError(ValueError):
    """A job cannot be requeued as asked. Its row is unchanged."""
