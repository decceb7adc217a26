"""Stored runs.

Other layers use `store.Store`, `snapshots.RunSnapshot`, `async_store.AsyncStore` and the types in `rows`. The tables,
the SQL and the stored JSON stay in this folder.
"""
