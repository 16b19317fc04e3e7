"""What people see of a workflow: its drawing, and what a requeue or a discard does to it."""
