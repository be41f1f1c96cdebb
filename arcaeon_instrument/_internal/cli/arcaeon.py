"""Arcaeon's own commands, which work on single ledger files: `head`, `append`, `declare-break` and `mcp`."""

import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

import click

from arcaeon_instrument._internal.cli.main import require_extra
from arcaeon_instrument._internal.cli.output import (
    complain,
    exit_code,
    json_option,
    print_json,
    print_result,
    say,
    store_option,
)
from arcaeon_instrument._internal.ledger import canonical
from arcaeon_instrument._internal.ledger.chain import Head
from arcaeon_instrument._internal.ledger.entries import authority
from arcaeon_instrument._internal.ledger.lines import is_wide_text, without_bom
from arcaeon_instrument._internal.ledger.names import newest_of_each
from arcaeon_instrument._internal.reading import ledgers_of
from arcaeon_instrument._internal.store import ledger_file
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify.results import worst
from arcaeon_instrument.errors import InvalidInputError

_FILE = click.Path(path_type=Path, dir_okay=False)
_principal_option = click.option("--principal", help="Add an authority block that names who acts.")


@click.command()
@click.argument("ledger", type=_FILE, required=False)
@store_option
@json_option
def head(ledger: Path | None, store: str | None, as_json: bool) -> int:
    """Print a pin: one line to publish where you cannot change it. With no LEDGER, the store's."""
    heads: dict[str, Head] = {}
    if ledger:
        with snapshot_of(ledger) as snapshot:
            heads[str(ledger)] = ledger_file.head_of(snapshot)
    else:
        opened = open_store(store)
        for name in newest_of_each(ledgers_of(opened)):
            with opened.snapshot(name) as snapshot:
                found = ledger_file.head_of(snapshot)
            heads[str(name)] = (
                found if found.rows else replace(found, ok=False, first_break="it has been emptied")
            )
    for label, found in heads.items():
        if as_json:
            print_json({"ledger": label, **asdict(found)})
        elif found.ok is False:
            complain(f"{label} is broken, so it has no pin ({found.first_break})")
        else:
            say(found.as_pin() if ledger else f"{label}: {found.as_pin()}")
    return exit_code(worst(found.ok for found in heads.values()))


@click.command()
@click.argument("ledger", type=_FILE)
@click.argument("record", default="-")
@_principal_option
@json_option
def append(ledger: Path, record: str, principal: str | None, as_json: bool) -> None:
    """Append RECORD, a JSON object, and print its chain value. With no RECORD, read standard input."""
    text = sys.stdin.buffer.read(canonical.MAX_ROW_BYTES + 1) if record == "-" else os.fsencode(record)
    if is_wide_text(text):
        raise InvalidInputError("the record is not UTF-8 (it is UTF-16 or UTF-32); nothing was appended")
    try:
        value = canonical.parse(without_bom(text))
    except canonical.UnreadableJSON as error:
        cause = f"not valid JSON ({error.__cause__})" if error.__cause__ else f"refused: {error}"
        raise InvalidInputError(f"the record is {cause}; nothing was appended") from None
    chain = ledger_file.Ledger(ledger).append(value, authority=authority(principal) if principal else None)
    print_result({"chain": chain}, chain, as_json=as_json)


@click.command()
@click.argument("ledger", type=_FILE)
@click.argument("line", type=int)
@click.argument("why")
@click.option("--resume-prev", metavar="CHAIN", help="The chain value that the next row links from.")
@_principal_option
@json_option
def declare_break(
    ledger: Path, line: int, why: str, resume_prev: str | None, principal: str | None, as_json: bool
) -> None:
    """Declare that LINE is broken, and say WHY. The ledger then verifies in part, never in full."""
    block = authority(principal) if principal else None
    row = ledger_file.declare_break(ledger, line, why, resume_prev=resume_prev, authority=block)
    said = f"Declared line {line} of {ledger}. It stays visible in every verdict."
    print_result(row, said, as_json=as_json)


@click.command()
@click.option(
    "--log",
    type=click.Path(path_type=Path, dir_okay=False),
    default="agent.log.jsonl",
    show_default=True,
    help="The ledger of ledger_append and ledger_verify.",
)
@click.option(
    "--ns-dir",
    type=click.Path(path_type=Path, file_okay=False),
    help="The folder of agents' own ledgers. Default: ledgers, beside the log.",
)
def mcp(log: Path, ns_dir: Path | None) -> None:
    """Serve the ledger tools to an MCP client, over stdio."""
    require_extra("mcp", "mcp")
    from arcaeon_instrument._internal.servers.mcp import LedgerTools, ledger_server

    ledger_server(LedgerTools(log.expanduser(), ns_dir and ns_dir.expanduser())).run()
