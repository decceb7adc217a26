"""Where a session keeps its runs, and who drives them."""
