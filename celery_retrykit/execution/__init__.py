"""A run of a job: `executor` says what came of it, and `carry_out` makes that last. Start at `run`."""
