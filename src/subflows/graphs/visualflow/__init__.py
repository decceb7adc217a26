"""VisualFlow files, run by an interpreter over `ctx`. This package is imported only when such a file is loaded."""
