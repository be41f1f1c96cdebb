"""Archiving 1,000 new rows of a small store and of one with a million rows, to SeaweedFS on loopback."""

import os
import statistics
import sys
import time
from pathlib import Path

from timing import report

from arcaeon_instrument import Recorder, context, record_tool
from arcaeon_instrument._internal.archive.upload import Archiver, Uploaded
from arcaeon_instrument._internal.store.bucket import Bucket
from arcaeon_instrument._internal.store.opening import open_store

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import buckets

CALLS = {"small": 500, "large": 500_000}  # A call has two rows.
NEW_CALLS = 500
ROUNDS = 7


def record(store: Path, calls: int) -> None:
    with Recorder("billing", store=store, durability="os") as recorder:
        refund = record_tool(lambda invoice, cents: "refunded", recorder=recorder, name="refund")
        for first in range(0, calls, NEW_CALLS):
            with context(subject=f"customer-{first}"):
                for number in range(first, first + NEW_CALLS):
                    refund(f"INV-{number}", number % 9000)


class CountingBucket(Bucket):
    requests = 0

    def _request(self, operation, **parameters):
        self.requests += 1
        return super()._request(operation, **parameters)


def archive(store: Path, bucket: CountingBucket) -> tuple[float, Uploaded]:
    """Each pass has a new archiver, which remembers nothing, as when the command is run."""
    bucket.requests = 0
    started = time.perf_counter()
    uploaded = Archiver(open_store(store), bucket).archive()
    assert uploaded.rows and not uploaded.failures
    return time.perf_counter() - started, uploaded


def run(folder: Path) -> None:
    if not buckets.program():
        print("This part needs SeaweedFS. `make bench` installs it if micromamba is there.")
        return
    with buckets.S3Server() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.environment)
        url = f"s3://{server.new_bucket()}"
        targets = {name: CountingBucket(f"{url}/{name}", lock_for="1d") for name in CALLS}
        for name, calls in CALLS.items():
            record(folder / name, calls)
            seconds, uploaded = archive(folder / name, targets[name])
            on_disk = sum(path.stat().st_size for path in (folder / name).rglob("*.jsonl"))
            print(
                f"All {uploaded.rows:,} rows ({on_disk / 1e6:,.1f} MB on disk): {seconds:.1f} s, "
                f"{uploaded.bytes / 1e6:,.2f} MB in {uploaded.objects} objects, "
                f"{targets[name].requests} requests"
            )
        times: dict[str, list[float]] = {name: [] for name in CALLS}
        for _ in range(ROUNDS):
            for name, bucket in targets.items():
                record(folder / name, NEW_CALLS)
                times[name].append(archive(folder / name, bucket)[0])
    took = {name: statistics.median(each) for name, each in times.items()}
    for name, seconds in took.items():
        print(f"  1,000 new rows, {name} store: {seconds * 1000:.0f} ms, {targets[name].requests} requests")
    ratio = took["large"] / took["small"]
    report("large / small", ratio, "at most 2", ratio <= 2)
