"""What a request asks its provider to cache."""
