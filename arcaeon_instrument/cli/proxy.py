"""`proxy`."""

import os
import re
from contextlib import suppress
from pathlib import Path

import click

from arcaeon_instrument.adapters.mcp.frames import MAX_FRAME_BYTES
from arcaeon_instrument.adapters.mcp.relay import Relay
from arcaeon_instrument.adapters.mcp.seam import Seam
from arcaeon_instrument.cli.children import code_for_failed_start, code_for_status
from arcaeon_instrument.cli.output import complain, policy_option, store_option, warn
from arcaeon_instrument.errors import InvalidInputError, LedgerWriteError
from arcaeon_instrument.recording.options import from_environment
from arcaeon_instrument.recording.processes import die_of
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.store.folder import store_around
from arcaeon_instrument.store.opening import DEFAULT_STORE


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- SERVER COMMAND")
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `mcp`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
@click.option("--server", metavar="LABEL", help="Kept with each call.")
@click.option("--session", metavar="ID", help="Kept as each call's conversation.")
@click.option("--ledger", type=click.Path(path_type=Path), help="In place of --store and --namespace.")
@click.option("--raw", is_flag=True, help="With --ledger: keep masked values, not only their digests.")
@click.option(
    "--max-frame",
    type=click.IntRange(min=1),
    default=MAX_FRAME_BYTES,
    metavar="BYTES",
    help="Record a larger frame's call without its values.",
)
def proxy(
    command: tuple[str, ...],
    store: str | None,
    namespace: str | None,
    principal: str | None,
    policy: Path | None,
    server: str | None,
    session: str | None,
    ledger: Path | None,
    raw: bool,
    max_frame: int,
) -> int:
    """Stand between an MCP client and a stdio server, and record every tool call."""
    if ledger:
        if store or namespace:
            raise InvalidInputError("give either --ledger, or --store and --namespace")
        store, namespace = _place_of(ledger.expanduser())
    recorder = Recorder(
        namespace or from_environment("namespace") or "mcp",
        store=store,
        principal=principal,
        policy=policy,
        content=True if raw else False if ledger else None,
    )
    try:
        relay = Relay(Seam(recorder, server=server, session=session, max_frame=max_frame), command)
    except OSError as error:
        complain(f"the server could not be started: {error.strerror}")  # its arguments may hold secrets
        return code_for_failed_start(error)
    from arcaeon_instrument.exporters.standard import start_exporters  # while the server starts too

    exporters = start_exporters(recorder)
    status = relay.wait()
    try:
        recorder.close()
    except LedgerWriteError as error:
        complain(str(error))
    for exporter in exporters:
        exporter.shutdown()
    if status < 0:
        die_of(-status)
    return code_for_status(status)


def _place_of(ledger: Path) -> tuple[str, str]:
    """A ledger needs a store around it, so the path that was asked for becomes a link into one."""
    if around := store_around(ledger):
        return around[0].location, around[1].namespace
    namespace = re.sub(r"[^A-Za-z0-9._-]", "-", ledger.stem).lstrip("._-")[:64] or "mcp"
    real = Path(DEFAULT_STORE, "ledgers", f"{namespace}.jsonl")
    with suppress(OSError):
        ledger.parent.mkdir(parents=True, exist_ok=True)
        ledger.symlink_to(real)
    if not (ledger.is_symlink() and Path(os.readlink(ledger)) == real):
        warn(f"{ledger} is left as it is; new calls go to {ledger.parent / real}")
    return str(ledger.parent / DEFAULT_STORE), namespace
