"""The inspector: stored runs as JSON, as a page and as one file. Only `api`, `guard` and `server` need the extra."""
