"""The providers that are reached through litellm."""
