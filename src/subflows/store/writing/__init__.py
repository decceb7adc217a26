"""From a live run to the store's tables."""
