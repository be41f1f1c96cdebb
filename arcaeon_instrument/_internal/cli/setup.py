"""`content-key` and `database`, which set up a store, and `doctor`, which checks the result."""

import shutil
import textwrap
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from arcaeon_instrument._internal.cli.main import require_extra
from arcaeon_instrument._internal.cli.output import (
    BOUNDED,
    FAILED,
    VERIFIED,
    counted,
    json_option,
    print_json,
    printable,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.doctor import Findings, examine, threats_for
from arcaeon_instrument._internal.retention.rekey import KeyChange
from arcaeon_instrument._internal.store.keyring import CONTENT_KEY_VARIABLE, PUBLIC_KEY_VARIABLE
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.store.postgres.store import PostgresStore


_FILE = click.Path(path_type=Path, dir_okay=False, resolve_path=True)


@click.group("content-key")
def content_key() -> None:
    """Make, show or replace the key that reads content."""


@content_key.command()
@click.option("--out", required=True, type=_FILE, metavar="FILE", help="Where to write the private key.")
@click.option("--old-key-is-lost", is_flag=True, help="Give up all content that needs the old key.")
@store_option
def new(out: Path, old_key_is_lost: bool, store: str | None) -> None:
    """Make a key that the store does not hold, so that agents can write content but not read it."""
    opened = open_store(store)
    _require_outside(opened, out)
    has_ledgers = bool(opened.ledgers())
    if has_ledgers:
        opened.require_original()
    was_plain = has_ledgers and not opened.keyring().public_keys()
    with opened.sealing():
        change = KeyChange(opened, out, is_first=True, old_is_lost=old_key_is_lost)
        counts = change.carry_out()
    say(f"{opened.location} now holds only the public key: {change.new.public}")
    say(f"The private key is in {out}. Back it up now, because without it no content can be read.")
    say(f"Give that file to readers as {CONTENT_KEY_VARIABLE}, and keep it away from agents.")
    if was_plain:
        warn("the content that was recorded until now stays unencrypted.")
    _warn_of_unreadable(counts)


@content_key.command()
@click.option(
    "--out",
    type=_FILE,
    metavar="FILE",
    help="A new file for the new private key. Leave it out if the folder keeps its own key.",
)
@click.option(
    "--prepare", is_flag=True, help="Only write FILE, so that readers and writers can get it first."
)
@store_option
def rotate(out: Path | None, prepare: bool, store: str | None) -> None:
    """Wrap every data key to a new key. Agents may be running. If it is interrupted, run it again."""
    opened = open_store(store)
    _current_key(opened)
    kept_at = opened.keyring().private_key_file
    if out:
        _require_outside(opened, out)
    elif kept_at and kept_at.is_symlink():
        # A copy of this store has the same link, and would lose its content if that file were rewritten.
        raise click.UsageError(
            f"{kept_at} links to a file that other stores may need; name a new file, with --out"
        )
    elif kept_at and kept_at.exists():
        out = kept_at
    else:
        raise click.UsageError("say where the new private key goes, with --out")
    with opened.sealing():
        change = KeyChange(opened, out, is_first=False)
        if prepare:
            change.prepare()
            say(f"{out} holds the old key and the next one, whose public half is {change.new.public}")
            say(f"Add that to {PUBLIC_KEY_VARIABLE} wherever you set it. Then run this without --prepare.")
            return
        counts = change.carry_out()
    say(f"{counted(counts['rewrapped'], 'data key')} now wrapped to {change.new.public}")
    say(f"The private key is in {out}. Back it up now, together with the keyring.")
    say("Then destroy every copy of the old key. That makes the older copies of the keyring useless.")
    _warn_of_unreadable(counts)


@content_key.command()
@store_option
def show(store: str | None) -> None:
    """Print the store's public key, for ARCAEON_CONTENT_PUBLIC_KEY."""
    say(_current_key(open_store(store)))


def _current_key(store: Store) -> str:
    public_keys = store.keyring().public_keys()
    if not public_keys:
        raise InvalidInputError(f"{store.location} has no content key; `content-key new` makes one")
    return public_keys[0]


def _require_outside(store: Store, out: Path) -> None:
    kept_at = store.keyring().private_key_file
    # `private` may be a link to another volume. A key that was written over the store's own would be deleted.
    if kept_at and (out.is_relative_to(store.location) or out.is_relative_to(kept_at.parent.resolve())):
        raise click.UsageError("--out must be outside the store, or the agent could read the key")
    if not out.parent.is_dir():
        raise click.UsageError(f"there is no folder {out.parent}")


def _warn_of_unreadable(counts: Counter[str]) -> None:
    if unreadable := counts["unreadable"]:
        warn(
            f"{counted(unreadable, 'data key')} could not be unwrapped, and stayed as before. "
            "`verify` shows which content is missing."
        )


@click.group()
def database() -> None:
    """Set up PostgreSQL."""


@database.command()
@store_option
def create(store: str | None) -> None:
    """Create the schema, or migrate an older one. Run this as the database's owner."""
    opened = _open_database(store)
    opened.create()
    say(f"{opened.location} is ready.")


@database.command()
@store_option
@click.argument("user", required=False)
@click.argument("namespaces", nargs=-1)
def limit(store: str | None, user: str | None, namespaces: tuple[str, ...]) -> None:
    """Limit an agent's database user to some namespaces, such as 'tenant-a*'.

    The user can then append to those namespaces and read their rows, and no others. '*' lifts the limit.
    Without namespaces, this shows the limits. Run this as the database's owner.
    """
    limits = _open_database(store).limits()
    if user and namespaces:
        limits.set(user, namespaces)
    limited = limits.all()
    for name in [user] if user else limited:
        say(f"{name} may use {', '.join(limited.get(name, ['every namespace']))}.")
    if not (user or limited):
        say("No user is limited.")


@database.command()
def roles() -> None:
    """Print the SQL that makes the roles."""
    require_extra("postgres", "psycopg")
    from arcaeon_instrument._internal.store.postgres.schema import script

    click.echo(script("roles"), nl=False)


def _open_database(store: str | None) -> "PostgresStore":
    require_extra("postgres", "psycopg")
    from arcaeon_instrument._internal.store.postgres.store import PostgresStore

    opened = open_store(store)
    if not isinstance(opened, PostgresStore):
        raise click.UsageError("give a postgresql:// URL as --store")
    return opened


@click.command()
@store_option
@click.option("--namespace", help="The agent's namespace. Default: $ARCAEON_NAMESPACE, or `default`.")
@click.option(
    "--witness",
    "named",
    multiple=True,
    envvar="ARCAEON_WITNESS",
    metavar="WHERE",
    help="The witness that the agent or a job publishes to. Default: $ARCAEON_WITNESS.",
)
@click.option("--policy", envvar="ARCAEON_POLICY", metavar="FILE", help="Default: $ARCAEON_POLICY.")
@json_option
def doctor(
    store: str | None, namespace: str | None, named: tuple[str, ...], policy: str | None, as_json: bool
) -> int:
    """Check whether this set-up records calls, and how safely.

    Run it as the agent's user, with the agent's environment. It changes nothing. Exit codes: 0 sound,
    3 working with weaknesses, 1 not working.
    """
    findings = examine(store, namespace, named, policy)
    levels = {finding.level for found in findings.values() for finding in found}
    code = FAILED if "failed" in levels else BOUNDED if "weak" in levels else VERIFIED
    verdict = {VERIFIED: "sound", BOUNDED: "working, with weaknesses", FAILED: "not working"}[code]
    protected, exposed = threats_for(findings)
    if as_json:
        listed = [{"check": topic, **each._asdict()} for topic, found in findings.items() for each in found]
        answer = {VERIFIED: True, BOUNDED: None, FAILED: False}[code]
        print_json({"ok": answer, "findings": listed, "protected_against": protected, "exposed_to": exposed})
        return code
    _print_findings(findings)
    detected = "Protected against (changes are not prevented, but `verify --trust --witness` finds them):"
    for title, threats in ((detected, protected), ("Not protected against:", exposed)):
        if threats and code != FAILED:
            say()
            say(title)
            for threat in threats:
                say(f"  - {threat}")
    say()
    say(f"This set-up is {verdict}. To check the records themselves, run `verify`.")
    return code


def _print_findings(findings: Findings) -> None:
    colours = {"ok": "green", "note": None, "weak": "yellow", "failed": "red"}
    width = min(shutil.get_terminal_size((110, 24)).columns, 110)
    wrap = partial(textwrap.wrap, width=max(width, 40), break_long_words=False, break_on_hyphens=False)
    margin = " " * 8
    for topic, found in findings.items():
        for level, text, next_step in found:
            for line in wrap(printable(f"{level:8}{topic}: {text}"), subsequent_indent=margin):
                say(line, colours[level])
            if next_step:
                for line in wrap(printable(f"{margin}Next: {next_step}"), subsequent_indent=margin):
                    say(line)
