"""`demo`: record a billing agent, then read, verify, tamper with and erase from its record."""

import shutil
import subprocess
import sys
import tempfile
from datetime import UTC
from pathlib import Path

import click

from arcaeon_instrument._internal.cli.output import counted, say
from arcaeon_instrument._internal.cli.retention import erase
from arcaeon_instrument._internal.cli.tables import print_calls
from arcaeon_instrument._internal.cli.verify import print_reports
from arcaeon_instrument._internal.reading import folder_holds
from arcaeon_instrument._internal.search.finder import find_calls
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify.results import combined
from arcaeon_instrument._internal.verify.store import Verifier
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError


@click.command()
@click.option(
    "--folder", type=click.Path(path_type=Path, file_okay=False), help="Default: a new temporary one."
)
@click.option(
    "--model", metavar="NAME", help="A real model in place of the script, as `create_agent` names it."
)
def demo(folder: Path | None, model: str | None) -> None:
    """Record a billing agent, verify its ledger, catch an edit, and erase a customer."""
    from arcaeon_instrument.demo import agent

    folder = folder or Path(tempfile.mkdtemp(prefix="arcaeon-demo-"))
    if folder.exists() and any(folder.iterdir()):
        raise InvalidInputError(f"{folder} is not empty; the demo needs a folder of its own")
    store = folder / "agent-audit"
    agent.open_shop(folder)

    _step(f"1. A billing agent works through two requests, on {agent.framework()}.")
    for answer in agent.work(folder, model):
        say(f"   {answer}")
    _step("2. A second agent is killed in the middle of a refund.")
    killed = subprocess.run([sys.executable, "-m", "arcaeon_instrument.demo.agent", str(folder)], check=False)
    say(f"   Its process ended with status {killed.returncode}.")

    _step("3. What did they do?")
    print_calls(find_calls(store), UTC)
    _step("4. Is this record the original?")
    reports = Verifier().store(open_store(store))
    print_reports(reports)
    _expect(bool(combined(reports)), "the honest ledger did not verify")
    _expect(bool(reports[0].findings.unfinished), "the killed refund is not shown as unfinished")

    _step("5. The agent read an API key from a file. Is it in the store?")
    files = [path for path in store.rglob("*") if path.is_file()]
    _expect(not folder_holds(open_store(store), agent.API_KEY.encode()), "the API key was stored")
    say(f"   No: it is in none of its {counted(len(files), 'file')}, even once they are decrypted.")

    _catch_an_edit(store, folder / "edited-copy")
    _erase_a_customer(store, folder / "erased-copy", folder / "old-backup")
    _step(f"The store is yours to try: arcaeon-instrument log --store {store}")


def _catch_an_edit(store: Path, copy: Path) -> None:
    shutil.copytree(store, copy)
    ledger = copy / "ledgers" / "billing.jsonl"
    lines = ledger.read_bytes().split(b"\n")
    declined = next((at for at, line in enumerate(lines) if b'"status": "error"' in line), None)
    if declined is None:  # A real model may never try the card.
        at, what = 1, "changes who made the first call"
        lines[at] = lines[at].replace(b"agent://", b"human://")
    else:
        at, what = declined, "turns the declined card into a success"
        lines[at] = lines[at].replace(b'"status": "error"', b'"status": "ok"')
    ledger.write_bytes(b"\n".join(lines))
    _step(f"6. In a copy, someone edits line {at + 1} and {what}.")
    reports = Verifier().store(open_store(copy))
    print_reports(reports)
    _expect(str(combined(reports).first_break).startswith(f"line {at + 1}:"), "the edit was not caught")


def _erase_a_customer(store: Path, copy: Path, backup: Path) -> None:
    shutil.copytree(store, copy)
    shutil.copytree(store, backup, ignore=shutil.ignore_patterns("keyring"))
    _step("7. In another copy, customer-377 asks to be erased. The record still verifies.")
    options = ["--store", str(copy), "--subject", "customer-377", "--reason", "a request", "--by", "demo"]
    erase.main(options, standalone_mode=False)
    reports = Verifier().store(open_store(copy))
    print_reports(reports)
    _expect(bool(combined(reports)), "the ledger did not verify after the erasure")

    _step("8. A backup from before is restored, with today's keyring. What does it still show?")
    shutil.copytree(copy / "private" / "keyring", backup / "private" / "keyring")
    _expect(not folder_holds(open_store(backup), b"customer-377"), "the backup still shows that customer")
    say("   Nothing of customer-377: the erasure destroyed the key to that content.")
    readable = sum(call["content"] == "intact" for call in find_calls(backup))
    say(f"   Other customers' calls that can still be read: {readable}.")


def _step(title: str) -> None:
    say()
    say(title, "cyan")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ArcaeonError(f"the demo failed: {otherwise}")
