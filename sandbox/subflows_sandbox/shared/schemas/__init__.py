"""JSON Schemas and the answers to them. The host runs this on its own schemas, and a child on a script's."""
