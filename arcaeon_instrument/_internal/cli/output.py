"""What all commands share: options, exit codes, and output.

A ledger may hold anything that a model or a user typed. It is printed as text, so that a terminal never obeys
it.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import click

from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument._internal.store.files import BINARY, PRIVATE_FILE

VERIFIED, FAILED, BOUNDED = 0, 1, 3
# Claude Code stops a tool only if its hook exits with this code. After any other, it would run unrecorded.
BLOCKS_THE_TOOL = 2

# A command has to feed its workers and take their results, so it cannot keep more than these busy.
_MOST_WORKERS = 6

Command = TypeVar("Command", bound=Callable[..., Any])

store_option = click.option(
    "--store", metavar="FOLDER|URL", help="The store. Default: $ARCAEON_STORE, or ./agent-audit."
)
namespace_option = click.option(
    "--namespace",
    "namespaces",
    multiple=True,
    metavar="NAME",
    help="Only this namespace. It can be repeated.",
)
trust_option = click.option(
    "--trust",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A trust file: the keys to accept, as `key` prints them.",
)
all_namespaces_option = click.option(
    "--all-namespaces", is_flag=True, help="The subject's id means the same person in every namespace."
)
by_option = click.option(
    "--by",
    metavar="NAME",
    callback=lambda _, __, given: storable(given or _this_user())[:200],
    help="Who does this. It goes into the row for good. Default: your user and host names.",
)
policy_option = click.option(
    "--policy", type=click.Path(path_type=Path), metavar="FILE", help="Deny the calls that it does not allow."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def refuse_several_namespaces(reached: Iterable[str], named: Sequence[str]) -> None:
    """Raises if a subject was found in several namespaces, unless the user named each of them.

    Customer 42 of one tenant is not customer 42 of another.
    """
    found = sorted(set(reached))
    if len(found) > 1 and not set(found) <= set(named):
        raise click.UsageError(
            f"that id is in {len(found):,} namespaces, where it may mean different people: "
            f"{', '.join(found)}. Choose with --namespace, or give --all-namespaces."
        )


def _this_user() -> str:
    import getpass  # These two are imported late, because few commands need them.
    import socket

    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def usable_cores() -> int:
    """Returns how many worker processes a command may fork."""
    if not hasattr(os, "sched_getaffinity"):  # Only on Linux is it safe to fork.
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def exit_code(ok: bool | None) -> int:
    if ok is None:
        return BOUNDED
    return VERIFIED if ok else FAILED


def printable(text: str) -> str:
    """Returns the text with its control characters, line ends and direction marks spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(text: str = "", colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def complain(text: str) -> None:
    click.echo(f"Error: {printable(text)}", err=True)


def complain_of_breaks(breaks: Sequence[str]) -> int:
    """Prints each break, and returns the command's exit code."""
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


@contextmanager
def private_output(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that only its owner can read, and that gets its name only once it is whole."""
    if path.exists() and not path.is_file():  # It is a pipe or a device, such as /dev/stdout.
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    draft = target.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, PRIVATE_FILE), "wb") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
