"""The commands that make and check evidence for someone else: packs, reports and proofs."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, TypeVar, Unpack

import click
import msgspec

from arcaeon_instrument._internal.cli.output import (
    all_namespaces_option,
    complain,
    complain_of_breaks,
    counted,
    exit_code,
    json_option,
    namespace_option,
    print_json,
    printable,
    private_output,
    refuse_several_namespaces,
    say,
    store_option,
    trust_option,
    warn,
)
from arcaeon_instrument._internal.cli.search import filter_options
from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument._internal.ledger.entries import opening
from arcaeon_instrument._internal.packs.build import make_excerpt, write_pack
from arcaeon_instrument._internal.packs.check import NO_CALLS, ExcerptCheck, check_pack
from arcaeon_instrument._internal.packs.excerpt import PROVABLE_FILTERS, Excerpt, rendered
from arcaeon_instrument._internal.packs.prove import NotSigned, prove_call, prove_run
from arcaeon_instrument._internal.proof.notes import Origin
from arcaeon_instrument._internal.proof.signing import sign_if_possible, signer_for
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.reading import NO_CONTENT_KEY, Namespaces, ledgers_of
from arcaeon_instrument._internal.search.filters import Filter, FilterOptions, filter_of
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.store.files import read_whole
from arcaeon_instrument._internal.store.folder.store import FolderKeyValues
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.verify.proofs import (
    UNKNOWN_KEY,
    AnchorTrust,
    CallProof,
    DayFile,
    RunProof,
    check_anchors,
    check_call_proof,
    check_run_proof,
    read_proof,
)
from arcaeon_instrument._internal.verify.results import Check, worst
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError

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
_out_option = click.option(
    "--out", required=True, type=click.Path(path_type=Path, dir_okay=False), help="The file to write."
)


@click.command()
@store_option
@filter_options()
@_out_option
@click.option("--complete", is_flag=True, help="Add the ledgers whole, to show that no call was withheld.")
@all_namespaces_option
@trust_option
def pack(
    store: str | None,
    out: Path,
    complete: bool,
    all_namespaces: bool,
    trust: Path | None,
    **filters: Unpack[FilterOptions],
) -> None:
    """Write a zip file of calls and their proofs, which an auditor can check offline."""
    opened, wanted = open_store(store), replace(filter_of(filters), has_exact_subjects=complete)
    if complete and (not wanted.subject or wanted.given().keys() - PROVABLE_FILTERS):
        raise click.UsageError(
            "--complete needs --subject, and takes no other filter than --namespace and one span of time"
        )
    if wanted.subject and not all_namespaces:
        wanted = _within_one_namespace(opened, wanted, complete=complete)
    trusted = TrustFile.read(trust) if trust else None
    excerpt = make_excerpt(opened, wanted, trusted, every_ledger=complete)
    if excerpt.breaks:
        raise DamagedLedgerError(f"no pack was made, since this record is broken: {excerpt.breaks[0]}")
    if _check_own_excerpt(excerpt, trusted) is False:
        raise DamagedLedgerError("no pack was made, since it would not verify")
    if complete:
        excerpt.opening = "".join(opening(opened.subject_key() or b"", each).hex() for each in wanted.subject)
        if excerpt.without_erased_ids().filters != excerpt.filters:
            warn("evidence.json in this pack names an erased subject, because the proof is about that id.")
    else:
        excerpt = excerpt.without_erased_ids()
    with private_output(out) as file:
        write_pack(file, opened, excerpt)
    _say_what_was_written(opened, out, excerpt)


def _within_one_namespace(store: Store, wanted: Filter, *, complete: bool) -> Filter:
    """Returns a filter that reaches only the subject's namespace, or only those that the user named."""
    with searching(store, wanted.namespace) as search:
        candidates = {name.namespace for name in search.names}
        if len(candidates) == 1 or candidates <= set(wanted.namespace):
            return wanted
        reached = {call["namespace"] for call in search.calls(wanted)}
    refuse_several_namespaces(reached, wanted.namespace)
    if complete and not reached:
        raise click.UsageError(
            "no call matches, and a complete pack holds whole ledgers. "
            "Say which with --namespace, or give --all-namespaces."
        )
    return replace(wanted, namespace=tuple(sorted(reached))) if complete else wanted


@click.command()
@store_option
@filter_options()
@_out_option
@trust_option
def report(store: str | None, out: Path, trust: Path | None, **filters: Unpack[FilterOptions]) -> int:
    """Write one web page of calls, which checks itself and loads nothing."""
    trusted = TrustFile.read(trust) if trust else None
    opened = open_store(store)
    excerpt = make_excerpt(opened, filter_of(filters), trusted)
    with private_output(out) as file:
        file.write(rendered(excerpt))
    _say_what_was_written(opened, out, excerpt)
    return complain_of_breaks(excerpt.breaks) or exit_code(_check_own_excerpt(excerpt, trusted))


def _check_own_excerpt(excerpt: Excerpt, trust: TrustFile | None) -> bool | None:
    """Checks an excerpt as `verify-proof` would, and prints whatever does not pass.

    Without a trust file, it does not tell the store's holder that the store's own key is unknown.
    """
    checks = dict.fromkeys(ExcerptCheck(excerpt, trust).checks())
    not_passed = [check for check in checks if not check.ok and check not in (UNKNOWN_KEY, NO_CALLS)]
    for check in not_passed:
        if check.ok is None:
            warn(f"not checked: {check.what}")
        else:
            complain(f"this does not hold: {check.what}")
    return worst(check.ok for check in not_passed)


def _say_what_was_written(store: Store, out: Path, excerpt: Excerpt) -> None:
    names = ", ".join(ledger.name for ledger in excerpt.ledgers) or "no ledger"
    calls = sum('"op": "tool.start"' in row.row for ledger in excerpt.ledgers for row in ledger.rows)
    calls = max(0, calls - len(excerpt.linked))
    say(f"{out}: {counted(calls, 'call')} from {names}.")
    if not calls:
        warn("no calls match.")
    elif store.keyring().public_keys() and not store.content_keys():
        warn(f"{out} lacks arguments and results, since {NO_CONTENT_KEY}.")


@click.command()
@click.argument("run_id", required=False)
@click.option("--call", metavar="ID", help="Prove this call instead of a run.")
@click.option("--content", is_flag=True, help="Also disclose the call's arguments, result and subject.")
@click.option("--verify", "then_verify", is_flag=True, help="Also check the proof, on standard error.")
@click.option(
    "--base-url", default="days", envvar="ARCAEON_BASE_URL", help="Where you publish the days folder."
)
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Default: standard output.")
@namespace_option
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
    namespaces: tuple[str, ...],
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
            opened, namespaces, lambda: prove_call(opened, call, namespace=namespaces, content=content)
        )
    else:
        proof = _once_signed(
            opened,
            namespaces,
            lambda: prove_run(opened, run_id or "", namespace=namespaces, base_url=base_url),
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
    return _print_checks(
        _own_checks(opened, proof, _anchor_trust(headers, tsa_root)), as_json=False, err=True
    )


def _once_signed(store: Store, namespaces: Namespaces, find: Callable[[], T]) -> T:
    """Returns the proof that `find` makes, after signing any rows that it lacks if the key is here."""
    with suppress(NotSigned):
        proof = find()
        if not isinstance(proof, CallProof) or any('"op": "tool.end"' in each.row for each in proof.rows):
            return proof
    sign_if_possible(store, ledgers_of(store, namespaces))
    return find()


def _own_checks(store: Store, proof: CallProof | RunProof, anchors: AnchorTrust) -> list[Check]:
    """Checks a proof for the store's holder, who trusts the keys that the store's own seed gives."""
    rows = proof.rows if isinstance(proof, CallProof) else filter(None, [proof.inclusion])
    origins = list(filter(None, (Origin.parse(each.vkey.partition("+")[0]) for each in rows)))
    seed = store.signing_seed()
    trust = (
        TrustFile({str(each): [signer_for(seed, each).key] for each in origins}, quorum="none")
        if seed
        else None
    )
    if isinstance(proof, CallProof):
        return check_call_proof(proof, trust)
    days = store.key_values("days")
    day = DayFile(days.read(f"{proof.date}.json") or b"", days) if proof.sealed else None
    return check_run_proof(proof, day, trust, anchors if day else AnchorTrust())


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
    trusted = TrustFile.read(trust) if trust else None
    anchors = _anchor_trust(headers, tsa_root)
    data = proof.read(2)
    if data == b"PK":  # Every zip file starts with these two bytes.
        file = proof if proof.seekable() else BytesIO(data + proof.read())
        checks, notes = check_pack(file, trusted, anchors, must_be_complete=complete)
        return _print_checks(checks, as_json=as_json, notes=notes)
    if complete:
        raise click.UsageError("only a pack can be --complete")
    data += proof.read(MAX_ROW_BYTES)
    if "run_id" in read_proof(data, dict):
        day = DayFile(read_whole(day_file), FolderKeyValues(day_file.parent)) if day_file else None
        if (headers or tsa_root) and not day:
            raise click.UsageError("an anchor is of a day, so give DAY_FILE too")
        return _print_checks(
            check_run_proof(read_proof(data, RunProof), day, trusted, anchors),
            as_json=as_json,
        )
    if day_file or headers or tsa_root:
        raise click.UsageError("only a run's proof has a day file and anchors")
    return _print_checks(check_call_proof(read_proof(data, CallProof), trusted), as_json=as_json)


@click.command()
@click.argument("file", type=_FILE)
@_header_option
@_root_option
@json_option
def verify_anchor(file: Path, headers: tuple[str, ...], tsa_root: Path | None, as_json: bool) -> int:
    """Check the .ots and .tsr beside FILE, offline."""
    beside = FolderKeyValues(file.parent)
    ots, tsr = (
        beside.read(f"{file.name}.{kind}") or beside.read(f"{file.stem}.{kind}") for kind in ("ots", "tsr")
    )
    checks = list(check_anchors(read_whole(file), ots, tsr, _anchor_trust(headers, tsa_root)))
    return _print_checks(
        checks or [Check(False, f"there is an .ots or a .tsr beside {file}")], as_json=as_json
    )


def _anchor_trust(headers: tuple[str, ...], tsa_root: Path | None) -> AnchorTrust:
    if not all(re.fullmatch(r"\s*[0-9a-fA-F]{160}\s*", header) for header in headers):
        raise InvalidInputError(
            "a block header is 160 hex digits, as `bitcoin-cli getblockheader HASH false` prints"
        )
    return AnchorTrust(
        [bytes.fromhex(header) for header in headers], read_whole(tsa_root) if tsa_root else None
    )


def _print_checks(checks: list[Check], *, as_json: bool, err: bool = False, notes: Sequence[str] = ()) -> int:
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
