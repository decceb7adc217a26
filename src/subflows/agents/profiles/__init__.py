"""Named settings for agents."""
