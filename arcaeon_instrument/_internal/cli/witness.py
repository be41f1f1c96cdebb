"""The `witness` commands, which run a witness server and manage its bearer keys."""

import sys
from contextlib import closing
from pathlib import Path

import click

from arcaeon_instrument._internal.cli.output import json_option, print_result, say
from arcaeon_instrument._internal.cli.serving import address_options, listening, require_extra
from arcaeon_instrument._internal.servers.witness import state

_folder_option = click.option(
    "--folder",
    type=click.Path(path_type=Path, file_okay=False),
    default="witness",
    envvar="ARCAEON_WITNESS_FOLDER",
    show_default=True,
    help="Where the witness keeps its key and what it has seen.",
)


@click.group()
def witness() -> None:
    """Run a witness, on a machine that the agent's operators do not control."""


@witness.command()
@click.argument("namespaces", nargs=-1, required=True)
@click.option("--read-only", is_flag=True, help="Make a key for an auditor, which can ask but not publish.")
@click.option("--name", help="The name in this witness's cosignatures, if it is being made now.")
@_folder_option
def add_key(namespaces: tuple[str, ...], read_only: bool, name: str | None, folder: Path) -> None:
    """Print a new bearer key for NAMESPACES, such as billing or 'tenant-*'.

    If the folder holds no witness yet, this makes one.
    """
    scopes = state.checked_scopes(namespaces)
    with closing(state.Database(folder, create=True, name=name)) as database:
        say(state.add_key(database, scopes, writes=not read_only))


@witness.command()
@_folder_option
@json_option
def keys(folder: Path, as_json: bool) -> None:
    """List the bearer keys, by id."""
    with closing(state.Database(folder)) as database:
        for grant in state.grants(database):
            may = "publishes and asks" if grant.writes else "asks"
            print_result(grant._asdict(), f"{grant.id}  {may}: {' '.join(grant.scopes)}", as_json=as_json)


@witness.command()
@click.argument("key_id", metavar="ID")
@_folder_option
def revoke(key_id: str, folder: Path) -> None:
    """Withdraw a bearer key, at once."""
    with closing(state.Database(folder)) as database:
        state.revoke_key(database, key_id)
    say(f"The key {key_id} is revoked.")


@witness.command()
@address_options(7380)
@_folder_option
def serve(host: str, port: int, folder: Path) -> None:
    """Cosign checkpoints and keep pins."""
    require_extra("server", "starlette", "uvicorn")
    from arcaeon_instrument._internal.servers.witness import app

    with closing(state.Database(folder)) as database, listening(host, port) as (listener, url):
        say(f"For a trust file: witness main {database.signer.key} {url}")
        sys.stdout.flush()
        app.serve(database, listener)
