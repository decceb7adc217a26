"""What all providers share between a request and its bytes."""
