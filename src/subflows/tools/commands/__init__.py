"""Programs as tools, and their confinement."""
