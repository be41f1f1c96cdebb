"""An MCP server that gives an agent five ledger tools, with Arcaeon's names and results.

The docstrings of the tools are what a model reads.
"""

import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial, wraps
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row, c14n, digest_bytes
from arcaeon_instrument._internal.ledger.chain import ChainWalk, VerifyResult, body_of_record
from arcaeon_instrument._internal.ledger.names import checked_namespace
from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data
from arcaeon_instrument._internal.store.ledger_file import Ledger, declare_break, snapshot_of
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

# Both major versions of the SDK work, because many applications are held to the first by other packages.
if TYPE_CHECKING or find_spec("mcp.server.mcpserver"):
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
else:
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp.exceptions import ToolError

MOST_EVENTS = 10_000
_NAME = "arcaeon-instrument"
_LONGEST_KEPT_ARGUMENTS = 4096
_TOOLS = ("ledger_append", "ledger_verify", "prove_my_conduct", "verify_peer_ledger", "declare_break")
_EMPTY = VerifyResult(ok=None, verified_scope="empty")


class LedgerTools:
    def __init__(self, log: Path, namespaces: Path | None) -> None:
        self._log, self._calls = Ledger(log), Ledger(f"{log}.calls.jsonl")
        self._folder = namespaces or log.parent / "ledgers"

    def ledger_append(self, record: dict[str, Any]) -> dict[str, Any]:
        """Add a record of an action to the tamper-evident log, and get its chain hash.

        Secrets are masked, and a record over 1 MiB is cut.
        """
        return {"ok": True, "chain": self._log.append(_masked(record))}

    def ledger_verify(self, strict: bool = False) -> dict[str, Any]:
        """Check the log. `ok` is true if every row verified, false if it is broken, and null if only a part
        could be checked, which is not a pass. With `strict`, that counts as broken."""
        calls = self._calls.verify(strict=strict)
        return {**asdict(self._log.verify(strict=strict)), "calls_record": _reported(calls, "ok")}

    def prove_my_conduct(self, namespace: str, events: list[str]) -> dict[str, Any]:
        """Add what you just did to your own ledger, and get one hash, `head_hash`, to give to your principal.
        `chain_verified` is true only if the whole ledger then verifies."""
        if len(events) > MOST_EVENTS:
            raise InvalidInputError(f"give at most {MOST_EVENTS:,} events at a time")
        ledger = self._ledger(namespace)
        rows = [_masked({"op": "conduct", "event": event}) for event in events]
        for row in rows:
            body_of_record(row)  # Each row is checked first, so that a refused one leaves none written.
        for row in rows:
            ledger.append(row)
        verdict, head = _EMPTY, None
        if ledger.path.exists():
            with snapshot_of(ledger.path) as snapshot:
                walk = ChainWalk(snapshot.chunks)
                verdict, head = walk.finish(), walk.head().chain
        return {
            **_reported(verdict, "chain_verified"),
            "head_hash": head,
            "namespace": namespace,
            "appended": len(rows),
        }

    def verify_peer_ledger(self, jsonl_text: str, strict: bool = False) -> dict[str, Any]:
        """Check another agent's exported ledger from its text. `first_break` is a line number. Text with no
        rows gives `ok` null. A sound chain does not show that rows were not cut from its end."""
        data = jsonl_text.encode(errors="surrogatepass")
        return _reported(ChainWalk(lambda: [data], strict=strict).finish(), "ok")

    def declare_break(self, namespace: str, reason: str) -> dict[str, Any]:
        """Own up to the first break in your ledger, and say why it is there. The ledger then verifies only
        within that scope, never in full. It is refused if nothing is broken."""
        ledger = self._ledger(namespace)
        line = _line_of(ledger.verify())
        if line is None:
            raise InvalidInputError(f"there is no break to declare in {namespace!r}")
        row = declare_break(ledger.path, line, Masker(BUILT_IN).text(reason))
        declared = {"declared_line": line, "reason": row["why"], "declaration_chain": row["chain"]}
        return {**_reported(ledger.verify(), "chain_verified"), "namespace": namespace, **declared}

    def require_calls_ledger(self) -> None:
        """Raises if calls cannot be recorded, so that no tool runs without a record."""
        self._calls.path.parent.mkdir(parents=True, exist_ok=True)
        self._calls.path.open("ab").close()

    def note_call(self, tool: object, arguments: Any, *, ok: bool) -> None:
        values = _masked({"tool": str(tool)[:128], "args": arguments})
        encoded = c14n(values["args"])
        if len(encoded) > _LONGEST_KEPT_ARGUMENTS:
            del values["args"]
        digest = digest_bytes(encoded).rpartition(":")[2]
        self._calls.append(
            {"op": "tool_call", **values, "args_digest": digest, "args_bytes": len(encoded), "ok": ok}
        )

    def _ledger(self, namespace: str) -> Ledger:
        path = self._folder / f"{checked_namespace(namespace)}.jsonl"
        own_paths = {os.path.realpath(own.path).lower() for own in (self._log, self._calls)}
        if os.path.realpath(path).lower() in own_paths:
            raise InvalidInputError(f"{namespace!r} names this server's own log; use another namespace")
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        if path.name not in names and path.name.lower() in map(str.lower, names):
            raise InvalidInputError(f"{namespace!r} differs only in case from a namespace that exists")
        return Ledger(path)


def _masked(record: Row) -> Row:
    """Masks a record's secrets. These rows hold their content themselves, so it can never be erased."""
    masked: Row = msgspec.json.decode(envelope_data({"row": record}, Masker(BUILT_IN), content=True))["row"]
    return masked


def _line_of(verdict: VerifyResult) -> int | None:
    found = re.match(r"line (\d+)", verdict.first_break or "")
    return int(found[1]) if found else None


def _reported(verdict: VerifyResult, ok_as: str) -> dict[str, Any]:
    fields = asdict(verdict)
    return {
        ok_as: fields.pop("ok"),
        **fields,
        "first_break": _line_of(verdict),
        "first_break_detail": verdict.first_break,
    }


def ledger_server(tools: LedgerTools) -> "MCPServer[Any]":
    async def noted(name: Any, arguments: Any, run: Callable[[], Awaitable[Any]]) -> Any:
        """Run one call and record it, even if its tool is unknown or its arguments are bad."""
        ok = False
        tools.require_calls_ledger()
        try:
            result = await run()
            ok = not (result.get("isError") if type(result) is dict else getattr(result, "is_error", False))
            return result
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(partial(tools.note_call, name, arguments or {}, ok=ok))

    async def middleware(ctx: Any, call_next: Any) -> Any:
        if ctx.method != "tools/call":
            return await call_next(ctx)
        params = ctx.params or {}
        return await noted(params.get("name"), params.get("arguments"), partial(call_next, ctx))

    class WithoutMiddleware(MCPServer[Any]):
        """Version 1 of the SDK has no middleware, and sends every call through this method."""

        async def call_tool(self, name: str, arguments: Any, *more: Any) -> Any:
            return await noted(name, arguments, partial(super().call_tool, name, arguments, *more))

    server: MCPServer[Any]
    if MCPServer.__name__ == "FastMCP":
        server = WithoutMiddleware(_NAME, log_level="WARNING")
    else:
        server = MCPServer(_NAME, version=version(_NAME), log_level="WARNING", middleware=[middleware])
    for name in _TOOLS:
        server.add_tool(_explaining(getattr(tools, name)))
    return server


def _explaining(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Turns our errors into `ToolError`, because the SDK hides the text of any other from the model."""

    @wraps(tool)
    def explained(**arguments: Any) -> Any:
        try:
            return tool(**arguments)
        except (ArcaeonError, OSError) as error:
            raise ToolError(str(error)) from error

    return explained
