"""Workflows written as data. Nothing here is imported until a graph is used."""
