"""The `import` command, which records the calls in saved traces."""

import click

from arcaeon_instrument._internal.adapters.otel.spans import Span
from arcaeon_instrument._internal.adapters.receiver.files import TraceFile
from arcaeon_instrument._internal.adapters.receiver.intake import (
    SPANS_PER_SAVE,
    Intake,
    Sender,
    traces_in_inbox,
)
from arcaeon_instrument._internal.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    print_json,
    say,
    store_option,
)
from arcaeon_instrument._internal.recording.options import default_namespace
from arcaeon_instrument._internal.recording.recorder import Recorder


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
    """Record the tool calls in saved traces: OTLP/JSON, Tempo, Jaeger, or Python's console exporter.

    A call that is recorded already is skipped, so a file can be given again.
    """
    span_count = faults = 0
    with Recorder(namespace or default_namespace(), store=store, principal=principal) as recorder:
        intake = Intake(recorder)
        sender = Sender(recorder.namespace)
        unsaved: list[Span] = []
        for path in files:
            with click.open_file(path, encoding="utf-8-sig") as opened:
                file = TraceFile(opened)
                for batch in file.batches():
                    span_count += len(batch.spans)
                    unsaved += batch.spans
                    if len(unsaved) >= SPANS_PER_SAVE:
                        intake.save(sender, unsaved)
                        unsaved = []
            for fault in file.faults():
                faults += 1
                complain(f"{path}: {fault}")
        intake.save(sender, unsaved)
        # This also finishes the traces that an interrupted import left in the inbox.
        intake.finish(traces_in_inbox(recorder.store, sender.prefix))
    faults += intake.unreadable_spans
    calls, runs = intake.written["calls"], intake.written["runs"]
    if as_json:
        print_json({"spans": span_count, "calls": calls, "runs": runs, "faults": faults})
    else:
        new = f"{counted(calls, 'new call')} and {counted(runs, 'new run')}"
        say(f"Read {counted(span_count, 'span')}, and recorded {new}.")
    return FAILED if faults else 0
