"""`prove`, `verify-proof` and `verify-anchor`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, TypeVar

import click
import msgspec

from arcaeon_instrument.audit.anchor_check import AnchorTrust, check_anchors
from arcaeon_instrument.audit.call_proofs import CallProof, NotSigned, prove_call
from arcaeon_instrument.audit.ledgers import ledgers_of
from arcaeon_instrument.audit.proof_check import Check, check_proof, read_proof
from arcaeon_instrument.audit.report import worst
from arcaeon_instrument.audit.run_check import DayGiven, check_run
from arcaeon_instrument.audit.run_proofs import RunProof, prove_run
from arcaeon_instrument.cli.files import private_output
from arcaeon_instrument.cli.output import (
    exit_code,
    json_option,
    print_json,
    printable,
    store_option,
    trust_option,
)
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.notary import sign_if_possible, signer_for
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.store.files import read_whole
from arcaeon_instrument.store.opening import open_store
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.shelves import FolderShelf

T = TypeVar("T")

_LABELS = {True: ("PASS", "green"), False: ("FAIL", "red"), None: ("NOT CHECKED", "yellow")}
_LAST_LINES = {
    True: "VERIFIED",
    False: "NOT VERIFIED",
    None: "INCOMPLETE: no check failed, but some were not made",
}
_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)
_header_option = click.option(
    "--block-header",
    "headers",
    multiple=True,
    metavar="HEX",
    help="A Bitcoin block's 80-byte header, from a source that you trust.",
)
_root_option = click.option(
    "--tsa-root", type=_FILE, help="The timestamp authority's root certificates, in PEM."
)


@click.command()
@click.argument("run_id", required=False)
@click.option("--call", metavar="ID", help="Prove this call instead of a run.")
@click.option("--content", is_flag=True, help="Also disclose the call's arguments, result and subject.")
@click.option("--verify", "then_verify", is_flag=True, help="Also check the proof, on standard error.")
@click.option(
    "--base-url", default="days", envvar="ARCAEON_BASE_URL", help="Where you publish the days folder."
)
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Default: standard output.")
@click.option("--namespace", help="Look only there.")
@_header_option
@_root_option
@store_option
def prove(
    run_id: str | None,
    call: str | None,
    content: bool,
    then_verify: bool,
    base_url: str,
    out: Path | None,
    namespace: str | None,
    headers: tuple[str, ...],
    tsa_root: Path | None,
    store: str | None,
) -> int:
    """Write the proof of a run, or of one call. `log --json` shows ids; eight digits are enough."""
    if (run_id is None) == (call is None) or (content and call is None):
        raise click.UsageError("give either RUN_ID or --call ID; only a call has --content")
    opened = open_store(store)
    proof: CallProof | RunProof
    if call is not None:
        proof = _once_signed(
            opened, namespace, lambda: prove_call(opened, call, namespace=namespace, content=content)
        )
    else:
        proof = _once_signed(
            opened, namespace, lambda: prove_run(opened, run_id or "", namespace=namespace, base_url=base_url)
        )
    text = msgspec.json.format(msgspec.json.encode(proof)) + b"\n"
    if out and content:
        with private_output(out) as file:
            file.write(text)
    elif out:
        out.write_bytes(text)
    else:
        click.echo(text, nl=False)
    if not then_verify:
        return 0
    return _report(_own_checks(opened, proof, _anchor_trust(headers, tsa_root)), as_json=False, err=True)


def _once_signed(store: Store, namespace: str | None, find: Callable[[], T]) -> T:
    """Sign rows that it may need, if the key is here. A reader's copy is left as it is."""
    with suppress(NotSigned):
        proof = find()
        if not isinstance(proof, CallProof) or any('"op": "tool.end"' in each.row for each in proof.rows):
            return proof
    sign_if_possible(store, ledgers_of(store, namespace))
    return find()


def _own_checks(store: Store, proof: CallProof | RunProof, anchors: AnchorTrust) -> list[Check]:
    """The store's holder trusts the keys that its own seed gives."""
    rows = proof.rows if isinstance(proof, CallProof) else filter(None, [proof.inclusion])
    origins = list(filter(None, (Origin.parse(each.vkey.partition("+")[0]) for each in rows)))
    seed = store.signing_seed()
    trust = (
        Policy({str(each): [signer_for(seed, each).key] for each in origins}, quorum="none") if seed else None
    )
    if isinstance(proof, CallProof):
        return check_proof(proof, trust)
    days = store.shelf("days")
    day = DayGiven(days.read(f"{proof.date}.json") or b"", days) if proof.sealed else None
    return check_run(proof, day, trust, anchors if day else AnchorTrust())


@click.command()
@click.argument("proof", type=click.File("rb"))
@click.argument("day_file", type=_FILE, required=False)
@click.option("--complete", is_flag=True, help="Fail unless a pack shows that no call was withheld.")
@trust_option
@_header_option
@_root_option
@json_option
def verify_proof(
    proof: BinaryIO,
    day_file: Path | None,
    complete: bool,
    trust: Path | None,
    headers: tuple[str, ...],
    tsa_root: Path | None,
    as_json: bool,
) -> int:
    """Check a pack, or a proof from `prove` or RunVouch, offline. Other days go beside DAY_FILE."""
    data, policy = proof.read(2), Policy.read(trust) if trust else None
    if data == b"PK":
        from arcaeon_instrument.audit.packs.checking import PackCheck

        check = PackCheck(policy, _anchor_trust(headers, tsa_root), must_be_complete=complete)
        checks = check.run(proof if proof.seekable() else BytesIO(data + proof.read()))
        return _report(checks, as_json=as_json, notes=list(dict.fromkeys(check.notes)))
    if complete:
        raise click.UsageError("only a pack can be --complete")
    data += proof.read(MAX_ROW_BYTES)
    if "run_id" in read_proof(data, dict):
        day = DayGiven(read_whole(day_file), FolderShelf(day_file.parent)) if day_file else None
        if (headers or tsa_root) and not day:
            raise click.UsageError("an anchor is of a day, so give DAY_FILE too")
        return _report(
            check_run(read_proof(data, RunProof), day, policy, _anchor_trust(headers, tsa_root)),
            as_json=as_json,
        )
    if day_file or headers or tsa_root:
        raise click.UsageError("only a run's proof has a day file and anchors")
    return _report(check_proof(read_proof(data, CallProof), policy), as_json=as_json)


@click.command()
@click.argument("file", type=_FILE)
@_header_option
@_root_option
@json_option
def verify_anchor(file: Path, headers: tuple[str, ...], tsa_root: Path | None, as_json: bool) -> int:
    """Check the .ots and .tsr beside FILE, offline."""
    beside = FolderShelf(file.parent)
    ots, tsr = (
        beside.read(f"{file.name}.{kind}") or beside.read(f"{file.stem}.{kind}") for kind in ("ots", "tsr")
    )
    checks = list(check_anchors(read_whole(file), ots, tsr, _anchor_trust(headers, tsa_root)))
    return _report(checks or [Check(False, f"there is an .ots or a .tsr beside {file}")], as_json=as_json)


def _anchor_trust(headers: tuple[str, ...], tsa_root: Path | None) -> AnchorTrust:
    if not all(re.fullmatch(r"\s*[0-9a-fA-F]{160}\s*", header) for header in headers):
        raise InvalidInputError(
            "a block header is 160 hex digits, as `bitcoin-cli getblockheader HASH false` prints"
        )
    return AnchorTrust(
        [bytes.fromhex(header) for header in headers], read_whole(tsa_root) if tsa_root else None
    )


def _report(checks: list[Check], *, as_json: bool, err: bool = False, notes: Sequence[str] = ()) -> int:
    ok = worst(check.ok for check in checks)
    if as_json:
        print_json({"ok": ok, "checks": [check._asdict() for check in checks], "notes": notes})
        return exit_code(ok)
    for check in checks:
        label, colour = _LABELS[check.ok]
        click.secho(f"{label} {printable(check.what)}", fg=colour, err=err)
    for note in notes:
        click.echo(f"Note: {printable(note)}", err=err)
    click.echo(_LAST_LINES[ok], err=err)
    return exit_code(ok)
