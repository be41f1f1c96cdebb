"""The seam between an MCP client and its server, where the agent has no say in what is recorded."""
