"""Shared options, and printing. What a ledger holds is shown as text, never obeyed by the terminal."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

VERIFIED, FAILED, BOUNDED = 0, 1, 3

Command = TypeVar("Command", bound=Callable[..., Any])

store_option = click.option(
    "--store", metavar="FOLDER|URL", help="The store. Default: $ARCAEON_STORE, or ./agent-audit."
)
namespace_option = click.option("--namespace", help="Only this namespace.")
trust_option = click.option(
    "--trust",
    type=click.Path(path_type=Path),
    metavar="POLICY",
    help="The keys to trust, as `key` prints them.",
)
policy_option = click.option(
    "--policy", type=click.Path(path_type=Path), metavar="FILE", help="Deny the calls that it does not allow."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def exit_code(ok: bool | None) -> int:
    return VERIFIED if ok else BOUNDED if ok is None else FAILED


def printable(text: str) -> str:
    """With control characters, line ends and direction marks spelled out."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(text: str = "", colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def complain(text: str) -> None:
    click.echo(f"Error: {printable(text)}", err=True)


def complain_of_breaks(breaks: Sequence[str]) -> int:
    """Gives the exit code."""
    for broken in breaks:
        complain(f"this record is broken: {broken}")
    return FAILED if breaks else VERIFIED


def warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", err=True)


def print_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value) + "\n")


def print_result(value: Any, sentence: str, *, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        say(sentence)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
