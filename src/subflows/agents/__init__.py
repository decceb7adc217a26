"""The agent loop, profiles, tools and structured output."""
