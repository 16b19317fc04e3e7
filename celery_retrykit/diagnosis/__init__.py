"""What is checked before a worker starts, and what `doctor` and the Policies page say of a project."""
