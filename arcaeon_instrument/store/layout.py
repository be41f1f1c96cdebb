"""Where things are in a store's folder, and what it remembers about itself under `private/`."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.subjects import key_fingerprint
from arcaeon_instrument.store.files import PRIVATE_FILE, PRIVATE_FOLDER, make_folder, write_whole

SUBJECT_KEY_VARIABLE = "ARCAEON_SUBJECT_KEY"
_SHORTEST_KEY = 32


class Identity(NamedTuple):
    store: str
    subject_key: bytes


class _Saved(msgspec.Struct):
    store: str
    subject_key: str  # its fingerprint


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.ledgers = root / "ledgers"
        self.private = root / "private"
        self.lock = self.private / "lock"
        self.content = self.private / "content"
        self._identity = self.private / "store.json"
        self._subject_key = self.private / "subject.key"
        # One file a namespace, naming its newest ledger: a deleted ledger is missed, not started again.
        self._markers = self.private / "namespaces"

    def ledger(self, name: LedgerName) -> Path:
        return self.ledgers / f"{name}.jsonl"

    def day(self, namespace: str, day: str) -> Path:
        return self.content / namespace / f"{day}.jsonl"

    def listed(self) -> list[LedgerName]:
        files = os.listdir(self.ledgers) if self.ledgers.is_dir() else []
        names = (LedgerName.parse(file.removesuffix(".jsonl")) for file in files if file.endswith(".jsonl"))
        return sorted(name for name in names if name)

    def marked(self) -> list[LedgerName]:
        markers = os.listdir(self._markers) if os.access(self._markers, os.R_OK) else []
        return [name for marker in markers if (name := self._marker(marker))]

    def newest(self, namespace: str) -> LedgerName | None:
        """The ledger that the namespace writes to, whether or not its file is still there."""
        name = self._marker(namespace.lower())
        if name and name.namespace != namespace:
            raise InvalidInputError(
                f"the namespace {namespace!r} differs only in case from {name.namespace!r}, "
                f"which {self.root} already has; use that spelling, or another name"
            )
        while self.ledger(following := name.next() if name else LedgerName(namespace)).exists():
            name = following
        return name

    def mark(self, name: LedgerName) -> None:
        if self._marker(name.namespace.lower()) != name:
            write_whole(self._markers / name.namespace.lower(), f"{name}\n".encode(), PRIVATE_FILE)

    def make_folders(self) -> None:
        make_folder(self.ledgers)
        make_folder(self.private, PRIVATE_FOLDER)

    def identity(self) -> Identity:
        """Made on first use. Hold the store's lock."""
        if not self._identity.exists():
            self._initialise()
        key = self.subject_key()
        if key is None:
            raise InvalidInputError(
                f"the subject key of {self.root} is missing; "
                f"restore {self._subject_key} or set {SUBJECT_KEY_VARIABLE}"
            )
        return Identity(self._saved().store, key)

    def subject_key(self) -> bytes | None:
        key = self._any_subject_key()
        if key and self._identity.exists() and key_fingerprint(key) != self._saved().subject_key:
            raise InvalidInputError(
                f"{self.root} was made with another subject key; check {SUBJECT_KEY_VARIABLE} "
                f"and {self._subject_key}"
            )
        return key

    def keep_torn(self, digest: str, fragment: bytes) -> None:
        make_folder(self.private / "torn", PRIVATE_FOLDER)
        write_whole(self.private / "torn" / digest, fragment, PRIVATE_FILE)

    def _initialise(self) -> None:
        self.private.chmod(PRIVATE_FOLDER)
        write_whole(self.private / ".gitignore", b"*\n", PRIVATE_FILE)
        make_folder(self.content, PRIVATE_FOLDER)
        make_folder(self._markers, PRIVATE_FOLDER)
        for name in self.listed():
            self.mark(name)
        key = self._any_subject_key()
        if key is None:
            key = os.urandom(32).hex().encode()
            write_whole(self._subject_key, key + b"\n", PRIVATE_FILE)
        saved = _Saved(os.urandom(16).hex(), key_fingerprint(key))
        write_whole(self._identity, msgspec.json.encode(saved) + b"\n", PRIVATE_FILE)

    def _saved(self) -> _Saved:
        try:
            return msgspec.json.decode(self._identity.read_bytes(), type=_Saved)
        except msgspec.DecodeError as error:
            raise InvalidInputError(f"{self._identity} is damaged ({error}); restore it") from None

    def _any_subject_key(self) -> bytes | None:
        if supplied := os.environ.get(SUBJECT_KEY_VARIABLE, "").strip():
            if len(supplied) < _SHORTEST_KEY:
                raise InvalidInputError(f"{SUBJECT_KEY_VARIABLE} needs {_SHORTEST_KEY} characters or more")
            return os.fsencode(supplied)
        return self._subject_key.read_bytes().strip() if os.access(self._subject_key, os.R_OK) else None

    def _marker(self, file_name: str) -> LedgerName | None:
        try:
            return LedgerName.parse((self._markers / file_name).read_text("ascii", "replace").strip())
        except (FileNotFoundError, NotADirectoryError):
            return None
