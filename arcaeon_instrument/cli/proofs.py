"""`prove` and `verify-proof`."""

from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

import click
import msgspec

from arcaeon_instrument.audit.call_proofs import CallProof, NotSigned, prove_call
from arcaeon_instrument.audit.proof_check import check_proof, read_proof
from arcaeon_instrument.audit.verifier import ledgers_of
from arcaeon_instrument.cli.output import exit_code, json_option, print_json, say, store_option, trust_option
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.proof.notary import Notary, newest_record
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.store.folder import open_store
from arcaeon_instrument.store.protocol import Store

_LABELS = {True: ("PASS", "green"), False: ("FAIL", "red"), None: ("NOT CHECKED", "yellow")}


@click.command()
@click.option(
    "--call", required=True, metavar="ID", help="As `log --json` shows it; eight digits are enough."
)
@click.option("--content", is_flag=True, help="Also disclose the call's arguments, result and subject.")
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Default: standard output.")
@click.option("--namespace", help="Look only there.")
@store_option
def prove(call: str, content: bool, out: Path | None, namespace: str | None, store: str | None) -> None:
    """Write one call's rows, with the proof that a signed checkpoint holds them."""
    opened = open_store(store)
    proof: CallProof | None = None
    with suppress(NotSigned):
        proof = prove_call(opened, call, namespace=namespace, content=content)
    if proof is None or not any('"op": "tool.end"' in each.row for each in proof.rows):
        _sign_new_rows(opened, namespace)
        proof = prove_call(opened, call, namespace=namespace, content=content)
    text = msgspec.json.format(msgspec.json.encode(proof)) + b"\n"
    out.write_bytes(text) if out else click.echo(text, nl=False)


def _sign_new_rows(store: Store, namespace: str | None) -> None:
    """If the key is here. A reader's copy of a store is left as it is."""
    for name in {name.namespace: name for name in ledgers_of(store, namespace)}.values():
        with suppress(ArcaeonError, OSError):
            record = newest_record(store, name)
            with store.snapshot(name) as snapshot:
                has_new_rows = snapshot.size > (record.length if record else 0)
            if has_new_rows:
                store.require_original()
                with closing(store.writer(name.namespace)) as writer:
                    Notary(store, writer).checkpoint()


@click.command()
@click.argument("proof", type=click.File("rb"))
@trust_option
@json_option
def verify_proof(proof: BinaryIO, trust: Path | None, as_json: bool) -> int:
    """Check a PROOF from `prove`, offline."""
    checks = check_proof(read_proof(proof.read(MAX_ROW_BYTES + 1)), Policy.read(trust) if trust else None)
    results = {check.ok for check in checks}
    ok = False if False in results else None if None in results else True
    if as_json:
        print_json({"ok": ok, "checks": [check._asdict() for check in checks]})
    else:
        for check in checks:
            label, colour = _LABELS[check.ok]
            say(f"{label}  {check.what}", colour)
    return exit_code(ok)
