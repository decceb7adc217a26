"""The ways in which a workflow waits for its jobs."""
