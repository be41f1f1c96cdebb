"""`import`."""

from collections.abc import Iterator

import click

from arcaeon_instrument.adapters.received.files import batches_in
from arcaeon_instrument.adapters.received.intake import Intake
from arcaeon_instrument.adapters.received.otlp import Batch
from arcaeon_instrument.adapters.received.sender import Sender
from arcaeon_instrument.adapters.spans.notes import Span
from arcaeon_instrument.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    print_json,
    say,
    store_option,
)
from arcaeon_instrument.recording.default import default_namespace
from arcaeon_instrument.recording.recorder import Recorder

_SPANS_AT_ONCE = 1000


@click.command("import")
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `default`.")
@click.option("--principal", help="For spans that name none.")
@json_option
def import_spans(
    files: tuple[str, ...], store: str | None, namespace: str | None, principal: str | None, as_json: bool
) -> int:
    """Record the tool calls in saved OTLP/JSON: a document in each of FILES, or one on each line.

    A call that is recorded already is passed over, so a file can be given again.
    """
    with Recorder(namespace or default_namespace(), store=store, principal=principal) as recorder:
        intake, sender = Intake(recorder), Sender(recorder.namespace)
        spans: list[Span] = []
        read, faults = 0, 0
        for path in files:
            for batch in _batches(path):
                if isinstance(batch, Batch):
                    spans += batch.spans
                    read += len(batch.spans)
                    if len(spans) >= _SPANS_AT_ONCE:
                        intake.take(intake.read(sender, spans), only_keep=True)
                        spans = []
                if isinstance(batch, str) or batch.rejected:
                    faults += 1
                    why = (
                        batch if isinstance(batch, str) else f"{counted(batch.rejected, 'span')} without ids"
                    )
                    complain(f"{path}: {why}")
        intake.take(intake.read(sender, spans), only_keep=True)
        intake.finish(sender)
    if as_json:
        print_json({"spans": read, "calls": intake.calls, "runs": intake.runs, "faults": faults})
    else:
        new = f"{counted(intake.calls, 'new call')} and {counted(intake.runs, 'new run')}"
        say(f"Read {counted(read, 'span')}, and recorded {new}.")
    return FAILED if faults else 0


def _batches(path: str) -> Iterator[Batch | str]:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            yield from batches_in(file)
    except UnicodeDecodeError:
        yield "it is not UTF-8 text; save it as that, uncompressed and as JSON"
