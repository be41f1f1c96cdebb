"""Verifying a million rows, as whole processes on one core, beside `arcaeon`."""

from pathlib import Path

from timing import report, whole_process

from arcaeon_instrument import Recorder, context, record_tool

ROWS = 1_000_000
_CHAIN = "import sys; from {} import verify_file; sys.exit(not verify_file(sys.argv[1]))"


def record_calls(store: Path, rows: int) -> Path:
    with Recorder("billing", store=store, durability="os") as recorder, context(subject="customer-812"):
        refund = record_tool(lambda invoice, cents: "refunded", recorder=recorder, name="refund")
        for number in range(rows // 2):
            refund(f"INV-{number}", number)
    return store / "ledgers" / "billing.jsonl"


def run(folder: Path) -> None:
    for rows in (100, ROWS):
        store = folder / f"rows-{rows}"
        ledger = record_calls(store, rows)
        print(f"\nVerifying {rows:,} rows ({ledger.stat().st_size / 1e6:,.1f} MB), the best of two")
        commands = {
            "arcaeon, chain": ("-c", _CHAIN.format("arcaeon.record.ledger"), str(ledger)),
            "ours, chain": ("-c", _CHAIN.format("arcaeon_instrument"), str(ledger)),
            "ours, `verify` of the store": ("-m", "arcaeon_instrument", "verify", str(store)),
        }
        runs = [{name: whole_process(*command) for name, command in commands.items()} for _ in range(2)]
        best = {name: min(each[name] for each in runs) for name in commands}
        for name, (seconds, megabytes) in best.items():
            print(f"  {name}: {seconds:.2f} s, {megabytes:,.0f} MB", flush=True)
        if rows < ROWS:
            theirs = min(whole_process("-m", "arcaeon", "verify", str(ledger))[0] for _ in range(5))
            ours = min(whole_process("-m", "arcaeon_instrument", "verify", str(store))[0] for _ in range(5))
            report(
                f"`verify` / `arcaeon verify` ({theirs:.2f} s)",
                ours / theirs,
                "at most 2",
                ours / theirs <= 2,
            )
    ratio = best["arcaeon, chain"][0] / best["ours, `verify` of the store"][0]
    report("`verify` of the store, times as fast as arcaeon's chain alone", ratio, "at least 2", ratio >= 2)
    ratio = best["arcaeon, chain"][0] / best["ours, chain"][0]
    report("`verify_file`, times as fast as arcaeon", ratio, "at least 2", ratio >= 2)
    peak = max(megabytes for name, (_, megabytes) in best.items() if name.startswith("ours"))
    report("peak megabytes", peak, "under 100", peak < 100)
