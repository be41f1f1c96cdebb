"""The commands that record another program and then exit: `hook`, `run` and `import`.

`hook` is a new process for every tool call, so the other two import their adapters only when they run.
"""

import os
import sys
import threading
from functools import partial
from pathlib import Path

import click

from arcaeon_instrument._internal.adapters.claude_code import MAX_EVENT_BYTES, take_event
from arcaeon_instrument._internal.cli.output import (
    BLOCKS_THE_TOOL,
    FAILED,
    complain,
    counted,
    json_option,
    policy_option,
    print_json,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.options import default_namespace, from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.store.opening import DEFAULT_STORE, chosen_location
from arcaeon_instrument.errors import LedgerWriteError, RecordingError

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
        status = code_for_failed_start(error)
    for file in evidence:
        if problem := file.add_to(opened):
            warn(f"the evidence {file.path} failed: {problem}")
    for number, url in enumerate(urls, 1):
        if not opened.add_evidence(url):
            warn(f"evidence URL {number} could not be read")
    code = code_for_status(status)
    if status < 0:
        opened.end("killed", exit_code=code)
    else:
        opened.end("error" if status else "ok", exit_code=code)
    close_or_complain(recorder)
    if status < 0:
        die_of(-status)
    return code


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
    from arcaeon_instrument._internal.adapters.receiver.files import TraceFile
    from arcaeon_instrument._internal.adapters.receiver.intake import (
        SPANS_PER_SAVE,
        Intake,
        Sender,
        traces_in_inbox,
    )

    span_count = faults = 0
    with Recorder(namespace or default_namespace(), store=store, principal=principal) as recorder:
        intake = Intake(recorder)
        sender = Sender(recorder.namespace)
        unsaved = []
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


def close_or_complain(recorder: Recorder) -> None:
    try:
        recorder.close()
    except LedgerWriteError as error:
        complain(str(error))


def code_for_failed_start(error: OSError) -> int:
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def code_for_status(status: int) -> int:
    """Return the exit code that a shell gives for a child's status, which is negative for a signal."""
    return status if status >= 0 else _KILLED - status
