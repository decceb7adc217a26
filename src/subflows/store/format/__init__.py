"""The tables, what their columns hold, and the migrations between formats."""
