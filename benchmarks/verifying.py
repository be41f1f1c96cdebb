"""Verifying a million rows, as whole processes, beside `arcaeon`."""

import json
from itertools import cycle, islice
from pathlib import Path

from arcaeon.record.ledger import Ledger
from stores import fill
from timing import report, whole_process

from arcaeon_instrument._internal.ledger.canonical import chain_body
from arcaeon_instrument._internal.ledger.chain import GENESIS, link

ROWS = 1_000_000
_CHAIN = "import sys; from {} import verify_file; sys.exit(not verify_file(sys.argv[1]))"


def record_calls(store: Path, rows: int) -> Path:
    return fill(store, rows // 2, lambda _: "customer-812")


def _written_by_arcaeon(folder: Path, rows: int) -> Path:
    """Lets `arcaeon` write a thousand rows, and repeats them under a new chain, since it syncs every row."""
    sample = folder / "sample.jsonl"
    theirs = Ledger(sample)
    for number in range(1000):
        theirs.append({"tool": "refund", "args": {"invoice": f"INV-{number}", "cents": number}, "ok": True})
    records = [json.loads(line) for line in sample.read_text().splitlines()]
    path, chain = folder / "theirs.jsonl", GENESIS
    with path.open("w") as file:
        for record in islice(cycle(records), rows):
            body = {key: value for key, value in record.items() if key != "chain"}
            chain = link(chain, chain_body(body))
            file.write(json.dumps({**body, "chain": chain}) + "\n")
    return path


def _best(commands: dict[str, tuple[int, tuple[str, ...]]], times: int) -> dict[str, tuple[float, float]]:
    """Runs each command on its number of cores, in turns, and returns its best seconds and megabytes."""
    runs = [
        {name: whole_process(*command, cores=cores) for name, (cores, command) in commands.items()}
        for _ in range(times)
    ]
    best = {name: min(each[name] for each in runs) for name in commands}
    for name, (seconds, megabytes) in best.items():
        print(f"  {name}: {seconds:.2f} s, {megabytes:,.0f} MB", flush=True)
    return best


def run(folder: Path) -> None:
    ours, their_chain = ("-m", "arcaeon_instrument", "verify"), ("-c", _CHAIN.format("arcaeon.record.ledger"))
    print("\nVerifying 100 rows, the best of five")
    ledger = str(record_calls(folder / "small", 100))
    commands = {
        "arcaeon": (2, ("-m", "arcaeon", "verify", ledger)),
        "ours": (2, (*ours, str(folder / "small"))),
    }
    best = _best(commands, 5)
    report(
        "`verify` / `arcaeon verify`", ratio := best["ours"][0] / best["arcaeon"][0], "at most 2", ratio <= 2
    )

    print(f"\nVerifying a store of {ROWS:,} rows, the best of two")
    ledger = str(record_calls(folder / "large", ROWS))
    commands = {
        "arcaeon, chain": (2, (*their_chain, ledger)),
        "ours, `verify_file`": (1, ("-c", _CHAIN.format("arcaeon_instrument"), ledger)),
        "ours, `verify` on one core": (1, (*ours, str(folder / "large"))),
        "ours, `verify` on two cores": (2, (*ours, str(folder / "large"))),
    }
    theirs, chain, _, whole = _best(commands, 2).values()
    report(
        "`verify`, times as fast as arcaeon's chain", ratio := theirs[0] / whole[0], "at least 3", ratio >= 3
    )
    report("`verify_file`, times as fast", ratio := theirs[0] / chain[0], "at least 2", ratio >= 2)
    report("peak megabytes of one process", whole[1], "under 100", whole[1] < 100)

    print(f"\nVerifying {ROWS:,} rows as arcaeon writes them, the best of two")
    ledger = str(_written_by_arcaeon(folder, ROWS))
    theirs, whole = _best({"arcaeon": (2, (*their_chain, ledger)), "ours": (2, (*ours, ledger))}, 2).values()
    report("`verify`, times as fast", ratio := theirs[0] / whole[0], "at least 4", ratio >= 4)
