"""`content-key`, which makes, shows and replaces the key that reads a store's content."""

from collections import Counter
from pathlib import Path

import click

from arcaeon_instrument._internal.cli.output import counted, say, store_option, warn
from arcaeon_instrument._internal.retention.rekey import KeyChange
from arcaeon_instrument._internal.store.keyring import CONTENT_KEY_VARIABLE, PUBLIC_KEY_VARIABLE
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError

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
    say(f"The private key is in {out.resolve()}. Back it up now, together with the keyring.")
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
