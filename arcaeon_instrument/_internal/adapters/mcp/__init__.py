"""The MCP proxy, which records calls between a client and its server, where the agent has no say.

`messages` reads JSON-RPC, `session` pairs calls with replies and records them, and `stdio` carries the bytes.
`reconcile` compares the proxy's record with an agent's own.
"""
