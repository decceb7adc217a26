"""The commands. Only the module of the chosen one is imported."""
