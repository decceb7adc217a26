"""The classes that speak each provider's API."""
