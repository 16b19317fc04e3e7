"""A busy site whose clock is moved on day by day, to see that nothing that it stores keeps growing."""
