"""Requests that go through a provider's batch API."""
