"""The tree of jobs under a run, and the kinds of job that need no model."""
