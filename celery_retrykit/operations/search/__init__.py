"""Finding jobs by what a person has typed."""
