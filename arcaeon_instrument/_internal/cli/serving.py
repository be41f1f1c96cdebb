"""What the commands that start a server share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from arcaeon_instrument._internal.cli.output import Command, say
from arcaeon_instrument.errors import InvalidInputError

if TYPE_CHECKING:
    import socket


def address_options(port: int) -> Callable[[Command], Command]:
    host_option = click.option(
        "--host", default="127.0.0.1", show_default=True, help="For any other, put a TLS proxy in front."
    )
    port_option = click.option(
        "--port", type=click.IntRange(0, 65535), default=port, show_default=True, help="0 takes a free one."
    )
    return lambda command: host_option(port_option(command))


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InvalidInputError(f"this needs an extra: pip install 'arcaeon-instrument[{extra}]'")


@contextmanager
def listening(host: str, port: int) -> Iterator[tuple["socket.socket", str]]:
    """Opens the port, prints its URL, and yields the socket with that URL."""
    import socket

    with socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    ) as listener:
        # Without this option, each answer would wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Listening on {url}")
        yield listener, url
