"""What is secret: which values are hidden in text, and which files are never offered."""
