"""What runs in a sandbox child process. It never imports subflows."""
