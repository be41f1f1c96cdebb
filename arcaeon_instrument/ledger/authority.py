"""The authority block: who acted, under which permissions, through which tool interface."""

from hashlib import sha256
from typing import Any

from arcaeon_instrument.ledger.canonical import Row, chain_body


def schema_hash(schema: Any) -> str:
    return sha256(chain_body(schema)).hexdigest()[:16]


def authority(
    principal: str,
    *,
    capability_version: str | None = None,
    tool_schema: Any = None,
    time_source: str = "local",
) -> Row:
    """The block to pass to `Ledger.append`. It is a claim in the row, not a signature."""
    hashed = None if tool_schema is None else schema_hash(tool_schema)
    return authority_block(principal, capability_version, hashed, time_source)


def authority_block(
    principal: str, capability_version: str | None, tool_schema_hash: str | None, time_source: str
) -> Row:
    block = {"principal": principal, "time_source": time_source}
    if capability_version is not None:
        block["capability_version"] = capability_version
    if tool_schema_hash is not None:
        block["tool_schema_hash"] = tool_schema_hash
    return block
