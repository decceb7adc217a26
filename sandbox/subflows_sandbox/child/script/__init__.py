"""What a script runs on: its `ctx`, its event loop, and its line to the host."""
