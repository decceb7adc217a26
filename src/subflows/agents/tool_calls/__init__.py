"""Calls of tools, by an agent or by `ctx.tool`."""
