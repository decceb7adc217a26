"""An agent's messages: keeping them, shortening them, and going through stored ones again."""
