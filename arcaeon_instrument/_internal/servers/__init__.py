"""The servers: the witness, the receiver of spans, the MCP proxy over HTTP, and the MCP server.

`Refusal` is defined here so that code which needs no web framework can raise it.
"""


class Refusal(Exception):
    """An HTTP request is not served. The client gets this status and this message."""

    def __init__(self, status: int, message: str, media_type: str = "text/plain") -> None:
        self.status = status
        self.message = message
        self.media_type = media_type
