"""The `serve` command, which runs the OTLP receiver, and its subcommands for bearer keys."""

import gc
import sys

import click

from arcaeon_instrument._internal.adapters.receiver.intake import Intake
from arcaeon_instrument._internal.cli.output import json_option, print_result, say, store_option
from arcaeon_instrument._internal.cli.serving import address_options, listening, require_extra
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.servers.receiver import keys as access
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError


@click.group(invoke_without_command=True)
@store_option
@address_options(4318)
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
    from arcaeon_instrument._internal.exporters.standard import start_exporters
    from arcaeon_instrument._internal.servers.http import run_server
    from arcaeon_instrument._internal.servers.receiver.app import receiver_app

    if not (grants := access.grants(open_store(store))):
        raise InvalidInputError("this store has no bearer key yet; run `serve add-key NAMESPACE` first")
    recorder = Recorder(grants[0].namespace, store=store, durability="disk")
    for grant in grants:  # Opening each namespace now lets the exporters see it before its first span.
        recorder.internal.writer_for(grant.namespace)
    intake = Intake(recorder)
    exporters = start_exporters(recorder, witnesses or None)

    def stop() -> None:
        recorder.close()
        for exporter in exporters:
            exporter.shutdown()

    # A batch makes about 50,000 objects, and nearly all of them are in use until it has been written.
    gc.freeze()
    gc.set_threshold(50_000)
    with listening(host, port) as (listener, _):
        sys.stdout.flush()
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
