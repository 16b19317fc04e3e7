"""A shop that depends on flaky partners. `make demo` runs it."""
