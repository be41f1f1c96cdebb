"""`hook`."""

import os
import sys
from pathlib import Path

import click

from arcaeon_instrument.adapters.hooks import MAX_EVENT_BYTES, take_event
from arcaeon_instrument.cli.output import policy_option, store_option
from arcaeon_instrument.recording.options import from_environment
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.store.opening import DEFAULT_STORE


@click.command()
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `claude-code`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
def hook(store: str | None, namespace: str | None, principal: str | None, policy: Path | None) -> None:
    """Record the Claude Code hook event on standard input. Exit code 2 stops its tool."""
    # A hook runs wherever the agent last changed directory to.
    in_project = os.path.join(os.environ.get("CLAUDE_PROJECT_DIR", ""), DEFAULT_STORE)
    recorder = Recorder(
        namespace or from_environment("namespace") or "claude-code",
        store=store or from_environment("store") or in_project,
        principal=principal,
        policy=policy,
    )
    take_event(recorder, sys.stdin.buffer.read(MAX_EVENT_BYTES + 1))
