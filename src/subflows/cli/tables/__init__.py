"""Tables in files: CSV, JSON Lines, Parquet and xlsx, read and written a row at a time."""
