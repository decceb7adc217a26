"""What happens in a run, and how that reaches its readers."""
