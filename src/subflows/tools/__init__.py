"""What agents can call: typed functions, the file tools, and the tools of MCP servers."""
