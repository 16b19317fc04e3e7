"""Jobs that wait in a store, and the dispatcher that sends them when they are due."""
