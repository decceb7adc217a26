"""What a run will cost, and asking a person about that."""
