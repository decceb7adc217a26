"""Code that both the host and a child process import."""
