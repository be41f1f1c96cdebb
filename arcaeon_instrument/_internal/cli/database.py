"""The commands `export`, which copies a store, and `database`, which sets up PostgreSQL."""

from typing import TYPE_CHECKING

import click

from arcaeon_instrument._internal.cli.output import counted, say, store_option
from arcaeon_instrument._internal.cli.serving import require_extra
from arcaeon_instrument._internal.reading import recovered_ledgers
from arcaeon_instrument._internal.store.keyring import CONTENT_KEY_VARIABLE
from arcaeon_instrument._internal.store.opening import copy_of, open_store

if TYPE_CHECKING:
    from arcaeon_instrument._internal.store.postgres.store import PostgresStore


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
