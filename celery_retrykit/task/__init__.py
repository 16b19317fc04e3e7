"""RetryTask and durable functions: how a task is declared, and how its calls reach a run."""
