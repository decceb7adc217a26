"""What each model takes, and what it caches."""
