"""Reading stored runs. All of it blocks."""
