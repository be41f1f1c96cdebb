"""Each command that works on a store, as a whole process, on both stores, at two sizes."""

import os
import subprocess
import sys
from pathlib import Path

from timing import earlier, whole_process

from arcaeon_instrument import Recorder, context, find_calls, record_tool

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from databases import Server

_CALLS_IN_A_RUN = 10
_COMMAND = ("-m", "arcaeon_instrument")


def _fill(store: str, calls: int) -> None:
    with earlier(2), Recorder("billing", store=store, durability="os") as recorder:
        lookup = record_tool(lambda invoice: {"invoice": invoice}, recorder=recorder, name="lookup")
        for number in range(calls // _CALLS_IN_A_RUN):
            with context(subject=f"customer-{number}"), recorder.run("nightly"):
                for invoice in range(_CALLS_IN_A_RUN):
                    lookup(f"INV-{invoice}")


def _commands(store: str) -> list[str]:
    call = next(find_calls(store))
    return [
        "verify",
        "log --json",
        "log --subject customer-1",
        "log --text INV-404",
        "runs",
        f"show {call['run']}",
        "head",
        "key",
        "pin --witness pins.jsonl",
        "seal",
        f"prove {call['run']}",
        "pack --subject customer-1 --complete --out pack.zip",
        "verify-proof pack.zip --complete --trust keys",
        "report --out report.html",
        "export --out copy",
        "erase --subject customer-1 --reason benchmark",
        "rotate",
        "retire billing --through 1",
    ]


def _time_each(store: str, folder: Path) -> dict[str, float]:
    folder.mkdir()
    os.chdir(folder)
    os.environ["ARCAEON_STORE"] = store
    Path("keys").write_bytes(subprocess.check_output([sys.executable, *_COMMAND, "key"]))
    return {
        " ".join(command.split()[: 2 if command.startswith("log") else 1]): whole_process(
            *_COMMAND, *command.split()
        )[0]
        for command in _commands(store)
    }


def run(folder: Path) -> None:
    os.environ.update(ARCAEON_SIGNING_KEY="a" * 64, ARCAEON_SUBJECT_KEY="b" * 64, XDG_CACHE_HOME=str(folder))
    columns = {}
    with Server() as server:
        for calls in (2000, 20_000):
            _fill(source := str(folder / f"calls-{calls}"), calls)
            os.environ["ARCAEON_CONTENT_KEY"] = f"{source}/private/content.key"
            whole_process(*_COMMAND, "export", "--store", source, "--out", url := server.new_database())
            columns[f"folder, {calls:,}"] = _time_each(source, folder / f"on-folder-{calls}")
            columns[f"PostgreSQL, {calls:,}"] = _time_each(url, folder / f"on-database-{calls}")
            del os.environ["ARCAEON_CONTENT_KEY"]
    print("  Seconds, by store and calls: " + " | ".join(columns))
    for command in next(iter(columns.values())):
        print(f"  {command}: " + " | ".join(f"{times[command]:.2f}" for times in columns.values()))
