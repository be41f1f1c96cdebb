"""The commands that keep running: `proxy`, `serve` (the OTLP receiver) and `witness`, with their bearer keys.

The web framework is an extra, so each command imports its server only when it starts one.
"""

import gc
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import click
from click.core import ParameterSource

from arcaeon_instrument._internal.adapters.command import die_of
from arcaeon_instrument._internal.adapters.mcp.server import RecordingOptions, ServerState
from arcaeon_instrument._internal.adapters.mcp.session import McpSession
from arcaeon_instrument._internal.adapters.mcp.stdio import StdioProxy
from arcaeon_instrument._internal.cli.main import require_extra
from arcaeon_instrument._internal.cli.output import (
    Command,
    complain,
    json_option,
    policy_option,
    print_result,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.cli.record import close_or_complain, code_for_failed_start, code_for_status
from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.options import from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.servers import keys as access
from arcaeon_instrument._internal.servers import witness_state as state
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.opening import DEFAULT_STORE, open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError


def _address_options(port: int) -> Callable[[Command], Command]:
    host_option = click.option(
        "--host", default="127.0.0.1", show_default=True, help="For any other, put a TLS proxy in front."
    )
    port_option = click.option(
        "--port", type=click.IntRange(0, 65535), default=port, show_default=True, help="0 takes a free one."
    )
    return lambda command: host_option(port_option(command))


@contextmanager
def _listening(host: str, port: int) -> Iterator[tuple[socket.socket, str]]:
    """Opens the port, prints its URL, and yields the socket with that URL."""
    with socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    ) as listener:
        # Without this option, each answer would wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Listening on {url}")
        yield listener, url


def _require_keys(store: Store) -> list[access.Grant]:
    if not (grants := access.grants(store)):
        raise InvalidInputError("this store has no bearer key yet; run `serve add-key NAMESPACE` first")
    return grants


def _open_namespaces(recorder: Recorder, grants: list[access.Grant]) -> None:
    """Open each key's namespace, so that the background tasks see it before its first call."""
    for grant in grants:
        recorder.internal.writer_for(grant.namespace)


def _start_background_tasks(recorder: Recorder, witnesses: Sequence[str] = ()) -> Callable[[], None]:
    """Return the function that stops them, after it has closed the recorder."""
    from arcaeon_instrument._internal.exporters.standard import start_exporters

    exporters = start_exporters(recorder, witnesses or None)

    def stop() -> None:
        close_or_complain(recorder)
        for exporter in exporters:
            exporter.shutdown()

    return stop


# The MCP proxy


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- SERVER COMMAND]")
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `mcp`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
@click.option("--upstream", metavar="URL", help="Stand before this HTTP server, in place of a command.")
@_address_options(7381)
@click.option(
    "--upstream-headers",
    type=click.File(encoding="utf-8-sig"),
    metavar="FILE",
    help="Lines of `Name: value` to send upstream. A bearer token can be in $ARCAEON_UPSTREAM_TOKEN instead.",
)
@click.option(
    "--upstream-timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="SECONDS",
    help="Give up on an upstream that is silent for this long. Default: never.",
)
@click.option("--require-key", is_flag=True, help="Ask for a bearer key on loopback too.")
@click.option("--server", metavar="LABEL", help="Kept with each call.")
@click.option("--session", metavar="ID", help="Kept as each call's conversation.")
@click.option("--ledger", type=click.Path(path_type=Path), help="In place of --store and --namespace.")
@click.option("--raw", is_flag=True, help="With --ledger: keep masked values, not only their digests.")
@click.option(
    "--max-frame",
    type=click.IntRange(min=1),
    metavar="BYTES",
    help="Record a larger frame's call without its values.",
)
@click.option("--http-forward", metavar="URL", help="As --upstream, but clients send their own credentials.")
@click.option("--listen", metavar="HOST:PORT", help="In place of --host and --port.")
def proxy(
    command: tuple[str, ...],
    store: str | None,
    namespace: str | None,
    principal: str | None,
    policy: Path | None,
    server: str | None,
    session: str | None,
    ledger: Path | None,
    raw: bool,
    max_frame: int | None,
    **http: Any,
) -> int:
    """Stand between an MCP client and its server, and record every tool call."""
    workers.never_install()
    url = http["upstream"] or http["http_forward"]
    if sum(map(bool, (command, http["upstream"], http["http_forward"]))) != 1:
        raise click.UsageError("give either `-- SERVER COMMAND` or `--upstream URL`")
    source_of = click.get_current_context().get_parameter_source
    if command and (given := [name for name in http if source_of(name) is ParameterSource.COMMANDLINE]):
        raise click.UsageError(f"--{given[0].replace('_', '-')} goes with --upstream, not with a command")
    content = True if raw else None
    if ledger:
        if store or namespace:
            raise InvalidInputError("give either --ledger, or --store and --namespace")
        store, namespace = _store_for(ledger.expanduser())
        content = raw
    recorder = Recorder(
        namespace or from_environment("namespace") or "mcp",
        store=store,
        principal=principal,
        policy=policy,
        content=content,
    )
    options = RecordingOptions(
        address=url or repr(command), label=server, conversation=session, is_remote=bool(url)
    )
    options.max_frame = max_frame or options.max_frame
    return (
        _proxy_to_command(recorder, options, command) if command else _proxy_to_url(recorder, options, **http)
    )


def _proxy_to_command(recorder: Recorder, options: RecordingOptions, command: tuple[str, ...]) -> int:

    try:
        relay = StdioProxy(McpSession(ServerState(recorder, options)), command)
    except OSError as error:
        complain(f"the server could not be started: {error.strerror}")  # Its arguments may hold secrets.
        return code_for_failed_start(error)
    stop = _start_background_tasks(recorder)  # This is slow, so the server starts up at the same time.
    status = relay.wait()
    stop()
    if status < 0:
        die_of(-status)
    return code_for_status(status)


def _proxy_to_url(
    recorder: Recorder,
    options: RecordingOptions,
    *,
    upstream: str | None,
    http_forward: str | None,
    upstream_headers: IO[str] | None,
    upstream_timeout: float | None,
    require_key: bool,
    host: str,
    port: int,
    listen: str | None,
) -> int:
    require_extra("server", "starlette", "uvicorn", "aiohttp")
    from arcaeon_instrument._internal.servers.http import run_server
    from arcaeon_instrument._internal.servers.proxy import MOST_CONNECTIONS, HttpProxy, Upstream, is_loopback

    if not re.fullmatch(r"(?i)https?://[^\s/?#]+\S*", options.address):
        raise click.UsageError("the upstream must be an http:// or https:// URL, with no spaces")
    if listen:
        address = re.fullmatch(r"\[?(.*?)\]?:([0-9]{1,5})", listen)
        if not address or int(address[2]) > 65535:
            raise click.UsageError("--listen takes HOST:PORT")
        host, port = address[1] or "127.0.0.1", int(address[2])
    elif http_forward and click.get_current_context().get_parameter_source("port") is ParameterSource.DEFAULT:
        port = 0  # This is arcaeon-adapter's default.
    requires_key = require_key or not is_loopback(host)
    if requires_key:
        _open_namespaces(recorder, _require_keys(recorder.store))
    target = Upstream(options.address, _upstream_headers(upstream_headers), upstream_timeout, not upstream)
    with _listening(host, port) as (listener, _):
        stop = _start_background_tasks(recorder)
        app = HttpProxy(recorder, options, target, requires_key=requires_key, on_exit=stop)
        run_server(app, listener, most_connections=MOST_CONNECTIONS, on_stop=app.end_idle_streams)
    return 0


def _upstream_headers(file: IO[str] | None) -> dict[str, str]:
    """Return the headers with the upstream's credential. No option takes it, since `ps` shows options."""
    lines = [line for line in file or () if line.strip()]
    if token := os.environ.get("ARCAEON_UPSTREAM_TOKEN", "").strip():
        lines.insert(0, f"Authorization: Bearer {token}")
    headers = [re.fullmatch(r"([\w-]+): *([ -~]+)", line.strip(), re.ASCII) for line in lines]
    if not all(headers):
        raise InvalidInputError("a header for the upstream must be `Name: value`, in ASCII and on one line")
    return {header[1].lower(): header[2] for header in headers if header}


def _store_for(ledger: Path) -> tuple[str, str]:
    """Return a store and a namespace for `--ledger`. A path outside any store becomes a link into one."""
    if around := store_around(ledger):
        store, name = around
        return store.location, name.namespace
    namespace = re.sub(r"[^A-Za-z0-9._-]", "-", ledger.stem).lstrip("._-")[:64] or "mcp"
    real = Path(DEFAULT_STORE, "ledgers", f"{namespace}.jsonl")
    with suppress(OSError):
        ledger.parent.mkdir(parents=True, exist_ok=True)
        ledger.symlink_to(real)
    if not (ledger.is_symlink() and Path(os.readlink(ledger)) == real):
        warn(f"{ledger} is left as it is; new calls go to {ledger.parent / real}")
    return str(ledger.parent / DEFAULT_STORE), namespace


# The receiver


@click.group(invoke_without_command=True)
@store_option
@_address_options(4318)
@click.option("--witness", "witnesses", multiple=True, metavar="URL", help="Publish to this witness.")
@click.option(
    "--max-request-bytes",
    type=click.IntRange(min=1),
    default=64 << 20,
    envvar="ARCAEON_MAX_REQUEST_BYTES",
    metavar="BYTES",
    help="The size of the largest request, once decompressed. Default: 64 MiB.",
)
@click.pass_context
def serve(
    ctx: click.Context,
    store: str | None,
    host: str,
    port: int,
    witnesses: tuple[str, ...],
    max_request_bytes: int,
) -> None:
    """Receive spans over OTLP/HTTP and record their tool calls. Make a key with `serve add-key` first."""
    if ctx.invoked_subcommand:
        return
    require_extra("server", "starlette", "uvicorn", "opentelemetry.proto")
    from arcaeon_instrument._internal.adapters.receiver.intake import Intake
    from arcaeon_instrument._internal.servers.http import run_server
    from arcaeon_instrument._internal.servers.receiver import receiver_app

    workers.never_install()
    grants = _require_keys(open_store(store))
    recorder = Recorder(grants[0].namespace, store=store, durability="disk")
    _open_namespaces(recorder, grants)
    intake = Intake(recorder)
    stop = _start_background_tasks(recorder, witnesses)
    # A batch makes about 50,000 objects, and nearly all of them are in use until it has been written.
    gc.freeze()
    gc.set_threshold(50_000)
    with _listening(host, port) as (listener, _):
        run_server(receiver_app(intake, max_request_bytes, stop), listener)


def _store(given: str | None) -> Store:
    """Open the store. `--store` may come before the subcommand or after it."""
    parent = click.get_current_context().parent
    return open_store(given or (parent.params["store"] if parent else None))


@serve.command()
@click.argument("namespace")
@click.option("--principal", help="Who the calls are recorded as. Default: agent://NAMESPACE.")
@store_option
def add_key(namespace: str, principal: str | None, store: str | None) -> None:
    """Print a new bearer key, whose spans go to NAMESPACE."""
    say(access.add_key(_store(store), namespace, principal))


@serve.command()
@store_option
@json_option
def keys(store: str | None, as_json: bool) -> None:
    """List the bearer keys, by id."""
    for grant in access.grants(_store(store)):
        shown = {"id": grant.id, "namespace": grant.namespace, "principal": grant.principal}
        print_result(shown, "  ".join(shown.values()), as_json=as_json)


@serve.command()
@click.argument("key_id", metavar="ID")
@store_option
def revoke(key_id: str, store: str | None) -> None:
    """Withdraw a bearer key, at once."""
    access.revoke_key(_store(store), key_id)
    say(f"The key {key_id} is revoked.")


# The witness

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


@witness.command("add-key")
@click.argument("namespaces", nargs=-1, required=True)
@click.option("--read-only", is_flag=True, help="Make a key for an auditor, which can ask but not publish.")
@click.option("--name", help="The name in this witness's cosignatures, if it is being made now.")
@_folder_option
def witness_add_key(namespaces: tuple[str, ...], read_only: bool, name: str | None, folder: Path) -> None:
    """Print a new bearer key for NAMESPACES, such as billing or 'tenant-*'.

    If the folder holds no witness yet, this makes one.
    """
    scopes = state.checked_scopes(namespaces)
    with closing(state.Database(folder, create=True, name=name)) as database:
        say(state.add_key(database, scopes, writes=not read_only))


@witness.command("keys")
@_folder_option
@json_option
def witness_keys(folder: Path, as_json: bool) -> None:
    """List the bearer keys, by id."""
    with closing(state.Database(folder)) as database:
        for grant in state.grants(database):
            may = "publishes and asks" if grant.writes else "asks"
            print_result(grant._asdict(), f"{grant.id}  {may}: {' '.join(grant.scopes)}", as_json=as_json)


@witness.command("revoke")
@click.argument("key_id", metavar="ID")
@_folder_option
def witness_revoke(key_id: str, folder: Path) -> None:
    """Withdraw a bearer key, at once."""
    with closing(state.Database(folder)) as database:
        state.revoke_key(database, key_id)
    say(f"The key {key_id} is revoked.")


@witness.command("serve")
@_address_options(7380)
@_folder_option
def witness_serve(host: str, port: int, folder: Path) -> None:
    """Cosign checkpoints and keep pins."""
    require_extra("server", "starlette", "uvicorn")
    from arcaeon_instrument._internal.servers.http import run_server
    from arcaeon_instrument._internal.servers.witness import witness_app

    with closing(state.Database(folder)) as database, _listening(host, port) as (listener, url):
        say(f"For a trust file: witness main {database.signer.key} {url}")
        run_server(witness_app(database), listener)
