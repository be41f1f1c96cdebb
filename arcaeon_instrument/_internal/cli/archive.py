"""The commands that copy a store: `archive` and `restore` for write-once storage, and `export`."""

import shlex
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import click

from arcaeon_instrument._internal.archive import restore as restoring
from arcaeon_instrument._internal.archive.upload import Archiver, Uploaded
from arcaeon_instrument._internal.cli.output import (
    BOUNDED,
    FAILED,
    VERIFIED,
    complain,
    counted,
    exit_code,
    json_option,
    namespace_option,
    print_json,
    say,
    store_option,
    trust_option,
    warn,
)
from arcaeon_instrument._internal.cli.verify import ProgressLine, print_reports
from arcaeon_instrument._internal.proof.signing import has_unsigned_rows, newest_record, sign_if_possible
from arcaeon_instrument._internal.reading import ledgers_of, recovered_ledgers
from arcaeon_instrument._internal.search.filters import span_of
from arcaeon_instrument._internal.store.bucket import LOCK_MODES, Bucket, Lock
from arcaeon_instrument._internal.store.keyring import CONTENT_KEY_VARIABLE
from arcaeon_instrument._internal.store.opening import copy_of, is_url, open_keyring, open_store
from arcaeon_instrument._internal.verify.results import combined, worst
from arcaeon_instrument._internal.verifying import verifier_for
from arcaeon_instrument.errors import InvalidInputError


@click.command()
@click.option("--to", required=True, metavar="s3://BUCKET/PREFIX", help="Use one prefix for each store.")
@click.option(
    "--lock-for",
    metavar="PERIOD",
    help="How long nobody can delete what is added, as in 7y. Default: the bucket's default retention.",
)
@click.option(
    "--lock-mode",
    type=click.Choice(LOCK_MODES),
    help="Privileged users can lift a governance lock. Default: the bucket's mode, or else compliance.",
)
@click.option(
    "--without-lock", is_flag=True, help="Ask for no lock, and accept a bucket without Object Lock."
)
@click.option("--dry-run", is_flag=True, help="Only say what would be added, and how it would be locked.")
@store_option
@json_option
def archive(
    to: str,
    lock_for: str | None,
    lock_mode: str | None,
    without_lock: bool,
    dry_run: bool,
    store: str | None,
    as_json: bool,
) -> int:
    """Copy what is new to a bucket with Object Lock. A lock cannot be undone, so try --dry-run first.

    Rows, checkpoints, seals, anchors and encrypted content are copied. Keys and the keyring are not.
    """
    bucket = Bucket(to, lock_for=lock_for, lock_mode=lock_mode, without_lock=without_lock)
    opened = open_store(store)
    names = ledgers_of(opened)
    opened.require_original()
    lock = bucket.new_lock()
    # These are looked at before signing, because an agent may add rows at any time afterwards.
    behind = {name: newest_record(opened, name) for name in names if has_unsigned_rows(opened, name)}
    if not dry_run:
        sign_if_possible(opened, recovered_ledgers(opened))
    uploaded = Archiver(opened, bucket, dry_run=dry_run).archive()
    unsigned = [
        name
        for name, record in behind.items()
        if name == opened.newest(name.namespace)
        and newest_record(opened, name) == record
        and has_unsigned_rows(opened, name)
    ]
    if as_json:
        counts = ("rows", "envelopes", "envelopes_gone", "objects", "bytes")
        print_json(
            {
                "dry_run": dry_run,
                "to": bucket.url,
                **{count: getattr(uploaded, count) for count in counts},
                "lock": lock and {"mode": lock.mode, "until": lock.until.isoformat()},
                "unsigned": list(map(str, unsigned)),
                "failed": list(map(str, {**uploaded.failures, **uploaded.damaged})),
            }
        )
    else:
        _print_upload(uploaded, bucket, lock, dry_run=dry_run)
    for name in unsigned:
        then = "A real run first signs them, if it has the key." if dry_run else "This host cannot sign them."
        warn(f"{name} has unsigned rows at its end, and only signed rows are archived. {then}")
    for name, why in uploaded.damaged.items():
        warn(f"{name} is damaged, and was not archived to its end: {why}")
    for name, why in uploaded.failures.items():
        complain(f"{name} was not archived to its end: {why}")
    if uploaded.failures:
        return FAILED
    return BOUNDED if unsigned and not dry_run else VERIFIED


def _print_upload(uploaded: Uploaded, bucket: Bucket, lock: Lock | None, *, dry_run: bool) -> None:
    if not uploaded.objects:
        say(f"Nothing {'would be' if dry_run else 'was'} added to {bucket.url}.")
        return
    what = f"{counted(uploaded.rows, 'row')} and {counted(uploaded.envelopes, 'envelope')}"
    size = f"{counted(uploaded.objects, 'object')}, {counted(uploaded.bytes, 'byte')}"
    say(f"{'Would add' if dry_run else 'Added'} {what} to {bucket.url}: {size}.")
    if lock:
        say(f"The objects {'would be' if dry_run else 'are'} locked {lock}.")
    else:
        say("No lock was asked for, so whoever can write to the bucket may be able to delete them.")
    if uploaded.envelopes_gone:
        say(f"Left out as erased or lost: {counted(uploaded.envelopes_gone, 'envelope')}.")


@click.command()
@click.option("--from", "source", required=True, metavar="s3://BUCKET/PREFIX", help="The archive.")
@click.option("--out", required=True, metavar="FOLDER", help="A new or empty folder.")
@click.option(
    "--keyring",
    metavar="FOLDER|URL",
    help="The newest copy of private/keyring, or a store that has it. Without it, no content can be read.",
)
@namespace_option
@click.option(
    "--since", metavar="TIME", help="Leave out generations that had ended by then (UTC by default)."
)
@click.option("--until", metavar="TIME", help="Stop at the first checkpoint after this time.")
@trust_option
@click.option("--store-id", metavar="ID", help="If several stores were archived under one prefix, this one.")
@json_option
def restore(
    source: str,
    out: str,
    keyring: str | None,
    namespaces: tuple[str, ...],
    since: str | None,
    until: str | None,
    trust: Path | None,
    store_id: str | None,
    as_json: bool,
) -> int:
    """Rebuild a store from its archive, and verify it. Content that was erased is left out."""
    bucket = Bucket(source)
    if is_url(out):
        raise click.UsageError("give a folder as --out; `export` can then copy it to a database")
    target = open_store(out or ".")
    folder = Path(target.location)
    if folder.exists() and any(folder.iterdir()):
        raise InvalidInputError(f"{folder} is not empty")
    keys = None if keyring is None else open_keyring(keyring)
    verifier = verifier_for(trust, None, namespaces, since, (), strict=False, archives=False)
    wanted = restoring.Wanted(
        namespaces,
        _as_in_rows(span_of(since, UTC)[0]) if since else None,
        _as_in_rows(span_of(until, UTC)[1]) if until else None,
        store_id,
        verifier.trust,
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    restored = restoring.restore(bucket, target, wanted, keys, folder.parent)
    # A namespace that began after --until is not there to be checked.
    verifier.namespaces = sorted({name.namespace for name in restored.rows}) if namespaces else ()
    with closing(ProgressLine()) as progress:
        verifier.progress = progress
        reports = verifier.store(target)
    ok = worst([combined(reports).ok, None if restored.left_out else True])
    if as_json:
        print_json(
            {
                "ok": ok,
                "rows": {str(name): rows for name, rows in restored.rows.items()},
                **{each: getattr(restored, each) for each in ("envelopes", "erased", "until")},
                "disturbances": restored.disturbances,
                "left_out": restored.left_out,
                "ledgers": [report.as_json() for report in reports],
            }
        )
    else:
        _print_restoration(restored, wanted, folder, has_keyring=keys is not None)
        print_reports(reports)
        if namespaces or since:
            options = [f"--namespace={each}" for each in verifier.namespaces]
            options += [f"--since={wanted.since}"] if since else []
            again = shlex.join(["arcaeon-instrument", "verify", str(folder), *options])
            say(f"This is a part of a store. To check it again, name that part: {again}")
    for sentence in restored.disturbances:
        warn(f"{sentence} Find out who did that. The first usable version of each object was read.")
    for sentence in restored.left_out:
        warn(sentence)
    return exit_code(ok)


def _as_in_rows(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _print_restoration(
    restored: restoring.Restored, wanted: restoring.Wanted, folder: Path, *, has_keyring: bool
) -> None:
    rows = counted(sum(restored.rows.values()), "row")
    say(f"Restored {rows} and {counted(restored.envelopes, 'envelope')} to {folder}.")
    if restored.erased:
        say(f"Left out because it was erased: {counted(restored.erased, 'envelope')}.")
    if restored.until != wanted.until:
        say(f"The rows go on until {restored.until}, to include the erasure of some of their content.")
    if not has_keyring:
        say("No content can be read, because no keyring was given (--keyring).")


@click.command()
@store_option
@click.option("--out", required=True, metavar="FOLDER|URL", help="A new folder, or an empty database.")
def export(store: str | None, out: str) -> None:
    """Copy a store, byte for byte, between a folder and a database.

    The keyring is copied. The subject key and the signing key are not, and a database gets no private key.
    """
    source, target = open_store(store), open_store(out or ".")
    names = recovered_ledgers(source)
    source.require_original()
    target.fill_from(copy_of(source))
    say(f"Copied {counted(len(names), 'ledger')} to {target.location}. Check the copy with `verify`.")
    kept_at = source.keyring().private_key_file
    if kept_at and kept_at.exists() and not target.keyring().private_key_file:
        say(f"To read its content, keep {kept_at}, and give that file as {CONTENT_KEY_VARIABLE}.")
