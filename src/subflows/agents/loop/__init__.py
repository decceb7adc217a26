"""The agent job: a model in a loop with its tools."""
