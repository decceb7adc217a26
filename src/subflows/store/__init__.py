"""Stored runs: the tables, the databases that hold them, and the journal that a run writes to."""
