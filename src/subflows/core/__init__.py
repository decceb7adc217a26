"""Jobs, runs, limits, records and events. Knows no model, SQL, HTTP or terminal."""
