"""Getting a message to the broker, or into a store that will send it later. Start at `submit`."""
