"""`make bench`, or `make bench ONLY=calls`. Each part runs in a process of its own."""

import os
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from timing import sync_time

PARTS = (
    "calls",
    "starting",
    "frameworks",
    "masking",
    "crowding",
    "verifying",
    "encrypting",
    "publishing",
    "sealing",
    "archiving",
    "receiving",
    "proxying",
    "http_proxying",
    "judging",
    "searching",
    "commands",
    "upgrading",
    "database",
    "fleet",
)

# In the checkout, since a temporary folder is often in memory, where a sync costs nothing.
DISK = Path(os.environ.get("BENCH_FOLDER") or Path(__file__).parent.parent / "build")


def run_part(name: str) -> None:
    DISK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DISK, prefix="bench-") as folder:
        print(
            f"\n== {name}: Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores"
        )
        print(f"One append and sync in {DISK} takes {sync_time(Path(folder)):.0f} microseconds.", flush=True)
        import_module(name).run(Path(folder))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run_part(sys.argv[1])
    else:
        for part in sys.argv[1:] or PARTS:
            subprocess.run([sys.executable, __file__, part], check=True)
