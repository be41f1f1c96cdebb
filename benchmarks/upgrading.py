"""`hook` and `log --json` as whole processes, beside release 0.3.1. Each release works on its own store."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from stores import fill
from timing import report, whole_process

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from databases import unpack_release

CALLS = 500_000
_HOOK_ROUNDS = 20
_COMMAND = ("-m", "arcaeon_instrument")
_RECORD = """
import sys
from arcaeon_instrument import Recorder, context, record_tool
with Recorder("billing", store="calls", durability="os") as recorder:
    refund = record_tool(lambda invoice, cents: "refunded", recorder=recorder, name="refund")
    for number in range(int(sys.argv[1])):
        with context(subject=f"customer-{number // 250}"):
            refund(f"INV-{number}", number)
"""


def _hook_seconds(place: Path, number: int) -> float:
    event = {
        "session_id": "benchmark",
        "hook_event_name": "PreToolUse",
        "tool_name": "Bash",
        "tool_input": {"command": "git status --short"},
        "tool_use_id": f"toolu_{number}",
    }
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *_COMMAND, "hook"], input=json.dumps(event).encode(), cwd=place, check=True
    )
    return time.perf_counter() - started


def _log_seconds(place: Path) -> float:
    os.chdir(place)
    whole_process(*_COMMAND, "log", "--store", "calls", "--subject", "nobody")  # This builds the index.
    return whole_process(*_COMMAND, "log", "--json", "--store", "calls", cores=2)[0]


def run(folder: Path) -> None:
    # An installed package has its bytecode, so both sides may keep theirs.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    places = {"0.3.1": unpack_release(folder / "released"), "now": folder}

    rounds = [[_hook_seconds(place, number) for place in places.values()] for number in range(_HOOK_ROUNDS)]
    before, now = map(statistics.median, zip(*rounds, strict=True))
    print(f"  hook: {before * 1000:.0f} ms in 0.3.1, {now * 1000:.0f} ms now")
    report("hook, now / 0.3.1", now / before, "at most 0.6", now / before <= 0.6)

    # The old release records its calls on the other core meanwhile.
    with subprocess.Popen([sys.executable, "-c", _RECORD, str(CALLS)], cwd=places["0.3.1"]) as recording:
        fill(places["now"] / "calls", CALLS, lambda number: f"customer-{number // 250}")
    if recording.returncode:
        raise RuntimeError("release 0.3.1 could not record its calls")
    before, now = map(_log_seconds, places.values())
    print(f"  log --json of {CALLS:,} calls, on two cores: {before:.1f} s in 0.3.1, {now:.1f} s now")
    report("log --json, times as fast as 0.3.1", before / now, "at least 2", before / now >= 2)
