"""What encryption adds to a call and to `verify`, and what a new subject costs.

The package cannot write a folder without encryption, so the plain stores here come from a patched writer.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count, repeat
from pathlib import Path
from unittest import mock

from timing import interleaved, report

from arcaeon_instrument import Recorder, context, record_tool, verify_store
from arcaeon_instrument._internal.cli.main import commands
from arcaeon_instrument._internal.recording.options import Durability

CALLS_TO_VERIFY = 4000
_ENCRYPTER = "arcaeon_instrument._internal.store.folder.keyring.Encrypter"


@contextmanager
def refunds(
    store: Path, durability: Durability, subjects: Iterator[str], *, is_plain: bool = False
) -> Iterator[Callable[[], None]]:
    """Yields a function that records one small call, for the next of these subjects."""
    with Recorder("billing", store=store, durability=durability) as recorder:
        tool = record_tool(lambda invoice, cents: "refunded", recorder=recorder, name="refund")

        def refund() -> None:
            with context(subject=next(subjects)):
                tool("INV-1042", 500)

        with mock.patch(_ENCRYPTER, return_value=None) if is_plain else nullcontext():
            refund()
        yield refund


def new_subjects() -> Iterator[str]:
    return (f"customer-{number}" for number in count())


def calls(folder: Path, durability: Durability) -> None:
    same = repeat("customer-812")
    with ExitStack() as stack:
        contenders = {
            "plain": refunds(folder / "plain", durability, same, is_plain=True),
            "encrypted": refunds(folder / "encrypted", durability, same),
            "new subject": refunds(folder / "new", durability, new_subjects()),
        }
        took = interleaved({name: stack.enter_context(each) for name, each in contenders.items()}, 128)
    print(f"\nA small call with durability={durability!r}, in microseconds")
    print("  " + ", ".join(f"{name}: {microseconds:.0f}" for name, microseconds in took.items()))
    added, first = took["encrypted"] / took["plain"], took["new subject"] / took["encrypted"]
    if durability == "disk":
        report("encrypted / plain", added, "at most 1.1", added <= 1.1)
        report("a new subject / a known one", first, "at most 2", first <= 2)
    else:
        print(f"  encrypted / plain: {added:.2f}; a new subject / a known one: {first:.2f}")


def verifying(folder: Path) -> None:
    stores = {
        "plain": repeat("customer-812"),
        "encrypted": repeat("customer-812"),
        "a new subject for each call": new_subjects(),
    }
    for name, subjects in stores.items():
        with refunds(folder / name, "os", subjects, is_plain=name == "plain") as refund:
            for _ in range(CALLS_TO_VERIFY - 1):
                refund()
    took = interleaved({name: partial(verify_store, folder / name) for name in stores}, 1)
    print("\nVerifying, in microseconds a row")
    print("  " + ", ".join(f"{name}: {each / CALLS_TO_VERIFY / 2:.1f}" for name, each in took.items()))
    added = took["encrypted"] / took["plain"]
    report("encrypted / plain", added, "at most 1.1", added <= 1.1)

    started = time.perf_counter()
    store = str(folder / "a new subject for each call")
    with mock.patch("click.secho"):
        commands.main(["content-key", "rotate", "--store", store], standalone_mode=False)
    print(
        f"\nRotating takes {(time.perf_counter() - started) / CALLS_TO_VERIFY * 1e6:.0f} microseconds a key."
    )


def run(folder: Path) -> None:
    calls(folder / "disk", "disk")
    calls(folder / "os", "os")
    verifying(folder / "verify")
