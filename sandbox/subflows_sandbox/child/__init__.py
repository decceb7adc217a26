"""Code that runs only in a child process. The host never imports it."""
