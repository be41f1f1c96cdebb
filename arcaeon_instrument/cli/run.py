"""`run`."""

from pathlib import Path

import click

from arcaeon_instrument.cli.children import code_for_failed_start, code_for_status
from arcaeon_instrument.cli.output import (
    complain,
    store_option,
    warn,
)
from arcaeon_instrument.errors import LedgerWriteError, RecordingError
from arcaeon_instrument.recording.commands import check_file, run_command, version_of
from arcaeon_instrument.recording.default import default_namespace
from arcaeon_instrument.recording.processes import die_of
from arcaeon_instrument.recording.recorder import Recorder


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
    if not all(url.lower().startswith(("http://", "https://")) and url.split() == [url] for url in urls):
        raise click.UsageError("--evidence-url takes an http:// or https:// URL, with no spaces")
    recorder = Recorder(namespace or default_namespace(), store=store)
    opened = recorder.open_run(agent, "cron", None)
    opened.cost = cost
    try:
        opened.channel.flush()
    except Exception as error:
        if recorder.fails_closed:
            opened.end("not_run")
            raise RecordingError(
                f"{agent} did not run, because the run could not be recorded: {error}"
            ) from error
    versions = [version_of(path) for path in files]
    try:
        status = run_command(opened, command)
    except OSError as error:
        complain(f"the command could not be started: {error}")
        status = code_for_failed_start(error)
    for path, version in zip(files, versions, strict=True):
        if wrong := check_file(opened, path, version):
            warn(f"the evidence {path} failed: {wrong}")
    for number, url in enumerate(urls, 1):
        if not opened.add_evidence(url):
            warn(f"evidence URL {number} could not be read")
    code = code_for_status(status)
    opened.end("killed" if status < 0 else "error" if status else "ok", exit_code=code)
    try:
        recorder.close()
    except LedgerWriteError as error:
        complain(str(error))
    if status < 0:
        die_of(-status)
    return code
