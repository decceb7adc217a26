"""Tables as the items of a map, and its results as columns."""
