"""The breaker, the budget, the concurrency limit and idempotency, shared by all workers through Redis."""
