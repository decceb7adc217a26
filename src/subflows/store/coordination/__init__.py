"""What the processes that share a store agree on. All of it blocks."""
