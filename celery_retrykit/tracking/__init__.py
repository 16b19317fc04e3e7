"""Which workers are alive, and what becomes of the jobs of one that has died."""
