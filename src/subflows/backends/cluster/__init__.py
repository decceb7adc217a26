"""Runs that are driven by workers: Temporal decides which one, and PostgreSQL holds everything else."""
