"""Files that an agent is given, from the call's argument to what its model sees."""
