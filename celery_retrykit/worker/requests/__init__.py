"""The main process's side of a job: its Request, and when its message is acknowledged."""
