"""Copies of the workspace in which subflows work, and the patches that come of them."""
