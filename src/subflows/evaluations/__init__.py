"""`session.evaluate`: evidence for the cheapest variant of a workflow that is good enough."""
