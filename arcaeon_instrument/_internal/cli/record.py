"""The commands that record another program: `hook`, `proxy` and `run`.

`hook` is a new process for every tool call, so the other two import their adapters only when they run.
"""

import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from arcaeon_instrument._internal.adapters.claude_code import MAX_EVENT_BYTES, take_event
from arcaeon_instrument._internal.cli.output import (
    BLOCKS_THE_TOOL,
    complain,
    policy_option,
    store_option,
    warn,
)
from arcaeon_instrument._internal.cli.serving import address_options, listening, require_extra
from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.options import default_namespace, from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.opening import DEFAULT_STORE, chosen_location
from arcaeon_instrument.errors import InvalidInputError, LedgerWriteError, RecordingError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.adapters.mcp.server import RecordingOptions

# These are a shell's exit codes.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_KILLED = 128  # The signal's number is added to this.


@click.command()
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `claude-code`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=45,
    show_default=True,
    metavar="SECONDS",
    help="Stop the tool if the event is not recorded in this time.",
)
def hook(
    store: str | None, namespace: str | None, principal: str | None, policy: Path | None, timeout: float
) -> None:
    """Record the Claude Code hook event on standard input. Exit code 2 stops its tool."""
    workers.never_install()
    # By default, Claude Code runs the tool when it has to end a slow hook. So the hook ends itself first.
    deadline = threading.Timer(timeout, _give_up, [timeout])
    deadline.daemon = True
    deadline.start()
    # A hook runs in whichever directory the agent last changed to, so the default store is the project's.
    in_project = os.path.join(os.environ.get("CLAUDE_PROJECT_DIR", ""), DEFAULT_STORE)
    namespace = namespace or from_environment("namespace") or "claude-code"
    store = chosen_location(store, in_project)
    open_recorder = partial(Recorder, namespace, store=store, principal=principal, policy=policy)
    take_event(sys.stdin.buffer.read(MAX_EVENT_BYTES + 1), namespace, store, open_recorder)


def _give_up(seconds: float) -> None:
    complain(f"the call could not be recorded within {seconds:g} s")
    sys.stderr.flush()
    os._exit(BLOCKS_THE_TOOL)  # The main thread may be stuck in the store.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- SERVER COMMAND]")
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `mcp`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
@click.option("--upstream", metavar="URL", help="Stand before this HTTP server, in place of a command.")
@address_options(7381)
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
    from arcaeon_instrument._internal.adapters.mcp.server import RecordingOptions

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


def _proxy_to_command(recorder: Recorder, options: "RecordingOptions", command: tuple[str, ...]) -> int:
    from arcaeon_instrument._internal.adapters.command import die_of
    from arcaeon_instrument._internal.adapters.mcp.server import ServerState
    from arcaeon_instrument._internal.adapters.mcp.session import McpSession
    from arcaeon_instrument._internal.adapters.mcp.stdio import StdioProxy

    try:
        relay = StdioProxy(McpSession(ServerState(recorder, options)), command)
    except OSError as error:
        complain(f"the server could not be started: {error.strerror}")  # Its arguments may hold secrets.
        return _code_for_failed_start(error)
    stop = _start_background_tasks(recorder)  # This is slow, so the server starts up at the same time.
    status = relay.wait()
    stop()
    if status < 0:
        die_of(-status)
    return _code_for_status(status)


def _proxy_to_url(
    recorder: Recorder,
    options: "RecordingOptions",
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
    from arcaeon_instrument._internal.servers.receiver.keys import grants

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
    known_keys = grants(recorder.store) if requires_key else []
    if requires_key and not known_keys:
        raise InvalidInputError("clients need a bearer key here; run `serve add-key NAMESPACE` first")
    for grant in known_keys:  # Opening each namespace now lets the exporters see it before its first call.
        recorder.internal.writer_for(grant.namespace)
    target = Upstream(options.address, _upstream_headers(upstream_headers), upstream_timeout, not upstream)
    with listening(host, port) as (listener, _):
        stop = _start_background_tasks(recorder)
        app = HttpProxy(recorder, options, target, requires_key=requires_key, on_exit=stop)
        sys.stdout.flush()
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


def _start_background_tasks(recorder: Recorder) -> Callable[[], None]:
    """Return the function that stops them, after it has closed the recorder."""
    from arcaeon_instrument._internal.exporters.standard import start_exporters

    exporters = start_exporters(recorder)

    def stop() -> None:
        _close(recorder)
        for exporter in exporters:
            exporter.shutdown()

    return stop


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


@click.command()
@click.argument("agent")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--evidence-file",
    "files",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    help="The command has to write this.",
)
@click.option("--evidence-url", "urls", multiple=True, metavar="URL", help="This has to answer afterwards.")
@click.option("--cost", type=click.FloatRange(0, 1e12), help="What the whole run costs, if you know.")
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or default.")
@store_option
def run(
    agent: str,
    command: tuple[str, ...],
    files: tuple[Path, ...],
    urls: tuple[str, ...],
    cost: float | None,
    namespace: str | None,
    store: str | None,
) -> int:
    """Record `-- COMMAND` as a run of AGENT. The command line itself is never stored."""
    from arcaeon_instrument._internal.adapters.command import EvidenceFile, die_of, run_command

    if not all(url.lower().startswith(("http://", "https://")) and url.split() == [url] for url in urls):
        raise click.UsageError("--evidence-url takes an http:// or https:// URL, with no spaces")
    recorder = Recorder(namespace or default_namespace(), store=store)
    opened = recorder.internal.open_run(agent, "cron", None)
    opened.cost = cost
    try:
        opened.writer.flush()
    except Exception as error:
        if recorder.internal.fails_closed:
            opened.end("not_run")
            raise RecordingError(
                f"{agent} did not run, because the run could not be recorded: {error}"
            ) from error
    evidence = [EvidenceFile(path) for path in files]
    try:
        status = run_command(opened, command)
    except OSError as error:
        complain(f"the command could not be started: {error}")
        status = _code_for_failed_start(error)
    for file in evidence:
        if problem := file.add_to(opened):
            warn(f"the evidence {file.path} failed: {problem}")
    for number, url in enumerate(urls, 1):
        if not opened.add_evidence(url):
            warn(f"evidence URL {number} could not be read")
    code = _code_for_status(status)
    if status < 0:
        opened.end("killed", exit_code=code)
    else:
        opened.end("error" if status else "ok", exit_code=code)
    _close(recorder)
    if status < 0:
        die_of(-status)
    return code


def _close(recorder: Recorder) -> None:
    try:
        recorder.close()
    except LedgerWriteError as error:
        complain(str(error))


def _code_for_failed_start(error: OSError) -> int:
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _code_for_status(status: int) -> int:
    """Return the exit code that a shell gives for a child's status, which is negative for a signal."""
    return status if status >= 0 else _KILLED - status
