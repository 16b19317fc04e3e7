"""What the main process does with a message before a task has it."""
