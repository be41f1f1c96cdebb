"""`pack` and `report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from arcaeon_instrument.audit.filters import Filter
from arcaeon_instrument.audit.lookup import filter_of
from arcaeon_instrument.audit.packs.archive import write_pack
from arcaeon_instrument.audit.packs.completeness import PROVABLE_FILTERS
from arcaeon_instrument.audit.packs.excerpt import Excerpt
from arcaeon_instrument.audit.packs.gathering import gather
from arcaeon_instrument.audit.packs.rendering import page_digest, rendered
from arcaeon_instrument.cli.files import private_output
from arcaeon_instrument.cli.filters import filter_options
from arcaeon_instrument.cli.output import (
    complain_of_breaks,
    counted,
    say,
    store_option,
    trust_option,
    warn,
)
from arcaeon_instrument.errors import DamagedLedgerError
from arcaeon_instrument.ledger.subjects import opening
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.store.opening import open_store
from arcaeon_instrument.store.protocol import Store

_out_option = click.option("--out", required=True, type=click.Path(path_type=Path, dir_okay=False))


@click.command()
@store_option
@filter_options()
@_out_option
@click.option("--complete", is_flag=True, help="Add the ledgers whole, to show that no call was withheld.")
@trust_option
def pack(store: str | None, out: Path, complete: bool, trust: Path | None, **filters: Any) -> None:
    """Write a zip file of calls and their proofs, which an auditor can check offline."""
    opened, wanted = open_store(store), filter_of(filters)  # type: ignore[arg-type]
    given = {name for name, value in asdict(wanted).items() if value is not None}
    if complete and ("subject" not in given or given - PROVABLE_FILTERS):
        raise click.UsageError(
            "--complete needs --subject, and takes no other filter than --namespace and times"
        )
    excerpt = _excerpt(opened, wanted, trust, every_ledger=complete)
    if excerpt.breaks:
        raise DamagedLedgerError(f"no pack was made, since this record is broken: {excerpt.breaks[0]}")
    if complete:
        excerpt.opening = opening(opened.subject_key() or b"", wanted.subject or "").hex()
    with private_output(out) as file:
        write_pack(file, opened, excerpt)
    _say_what(out, excerpt)


@click.command()
@store_option
@filter_options()
@_out_option
@trust_option
def report(store: str | None, out: Path, trust: Path | None, **filters: Any) -> int:
    """Write one web page of calls, which checks itself and loads nothing."""
    excerpt = _excerpt(open_store(store), filter_of(filters), trust)  # type: ignore[arg-type]
    with private_output(out) as file:
        file.write(rendered(excerpt))
    _say_what(out, excerpt)
    return complain_of_breaks(excerpt.breaks)


def _excerpt(store: Store, wanted: Filter, trust: Path | None, *, every_ledger: bool = False) -> Excerpt:
    witnesses = [str(each.key) for each in Policy.read(trust).witnesses.values()] if trust else []
    excerpt = gather(store, wanted, every_ledger=every_ledger)
    excerpt.witnesses, excerpt.page = witnesses, page_digest()
    return excerpt


def _say_what(out: Path, excerpt: Excerpt) -> None:
    names = ", ".join(ledger.name for ledger in excerpt.ledgers) or "no ledger"
    calls = sum('"op": "tool.start"' in row.row for ledger in excerpt.ledgers for row in ledger.rows)
    say(f"{out}: {counted(calls, 'call')} from {names}.")
    if not calls:
        warn("no calls match.")
