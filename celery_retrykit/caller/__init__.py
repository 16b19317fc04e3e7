"""A job on its way from whoever sends it: the outbox, unique jobs, and a canvas's next steps. Start at `sends`."""
