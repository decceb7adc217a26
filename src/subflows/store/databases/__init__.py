"""SQLite and PostgreSQL, behind the seam in `store/database.py`."""
