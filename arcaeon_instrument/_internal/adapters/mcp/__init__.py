"""The MCP proxy, which records calls between a client and its server, where the agent has no say.

`messages` reads JSON-RPC, and `session` pairs calls with replies and records them. `server` keeps what
outlasts a session. `stdio` carries the bytes to a local server, and `servers/proxy.py` to a remote one.
`reconcile` compares the proxy's record with an agent's own.
"""
