"""The runs of one session, and what its host is told of them."""
