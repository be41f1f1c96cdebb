"""A witness that is a file of pins, as Arcaeon has it. It is as independent as the place where it is kept."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain as concatenate
from pathlib import Path

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.lines import Unterminated, is_torn, row_in, split_lines, without_bom
from arcaeon_instrument.ledger.verdict import Head
from arcaeon_instrument.proof.notes import Signature
from arcaeon_instrument.proof.witnesses import pins
from arcaeon_instrument.proof.witnesses.protocol import Held, Offer, Statement
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import SHARED_FILE, AppendFile, lines_backward, make_folder, sync_folder
from arcaeon_instrument.store.snapshots import snapshot_of


class WitnessStore:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.label = os.fspath(path)

    def record(self, namespace: str, head: Head, *, received_at: str | None = None) -> Row:
        """Append a pin, durably. One that goes back on the last is refused."""
        head.require_unbroken()
        make_folder(self.path.parent)
        with (
            locks.locked(locks.lock_path(self.path)),
            closing(AppendFile(self.path, create_mode=SHARED_FILE)) as file,
        ):
            if not file.size:
                sync_folder(self.path.parent)
            fragment = next(lines_backward(file.fd, file.size))
            whole = file.size - len(fragment) if is_torn(fragment) else file.size  # a torn pin never counted
            last = next((line for line in lines_backward(file.fd, whole) if without_bom(line).strip()), None)
            if last is not None and not pins.is_pin(row_in(last)):
                raise InvalidInputError(f"{self.label} does not end in a pin, so nothing was added to it")
            prev = (row_in(last or b"") or {}).get("self", pins.GENESIS)
            latest = _newest(lines_backward(file.fd, whole), namespace)
            pin = pins.next_pin(namespace, head, received_at, latest, prev)
            file.resize(whole)
            line_end = b"\n" if fragment and not is_torn(fragment) else b""
            file.append(line_end + json.dumps(pin).encode() + b"\n")
            file.sync()
            return pin

    def latest(self, namespace: str) -> Row | None:
        if not self.path.exists():
            return None
        with snapshot_of(self.path) as snapshot:
            return _newest(snapshot.lines_backward(), namespace)

    def history(self, namespace: str) -> list[Row]:
        found = (pin for _, pin in self._numbered()) if self.path.exists() else ()
        return [pin for pin in found if pin and pins.is_pin(pin) and pin.get("namespace") == namespace]

    def verify(self) -> Row:
        """Check the pins' own chain."""
        try:
            return pins.check_pins(self._numbered())
        except OSError as error:
            return {**pins.check_pins([]), "ok": False, "breaks": 1, "first_break": f"unreadable: {error}"}

    def publish(self, offer: Offer) -> list[Signature]:
        pins.publish_pin(self, offer)
        return []

    def ask(self, namespaces: dict[str, list[str]], held: Held) -> list[Statement]:
        numbered = list(self._numbered())
        pins.require_chained(numbered)
        return [pins.statement_of(pin, self.label, str(pin.get("namespace"))) for _, pin in numbered if pin]

    def _numbered(self) -> Iterator[tuple[int, Row | None]]:
        with snapshot_of(self.path) as snapshot:
            for number, line in enumerate(concatenate.from_iterable(split_lines(snapshot.chunks())), 1):
                if without_bom(line).strip() and not (isinstance(line, Unterminated) and is_torn(line)):
                    yield number, row_in(line)


def _newest(lines: Iterable[bytes], namespace: str) -> Row | None:
    # Most lines are passed over unparsed. A name that JSON may spell in several ways matches them all.
    hint = namespace.encode() if namespace.isascii() and json.dumps(namespace)[1:-1] == namespace else b""
    found = (row_in(line) for line in lines if hint in line)
    return next(
        (pin for pin in found if pin and pins.is_pin(pin) and pin.get("namespace") == namespace), None
    )
