"""Where everything is in a store's folder, and what the store remembers about itself.

ledgers/NAME.jsonl, NAME.checkpoints   rows and checkpoints, which hold no content
ledgers/days/                          the openings of the day seals
days/                                  the day seals, which can be published
private/content/NAMESPACE/DAY.jsonl    envelopes, encrypted
private/keyring/                       the public content key, and the wrapped data keys
private/namespaces/                    a marker for each namespace, which names its newest ledger
private/journal/, torn/, spool/        journals, torn pieces, and key-value data
private/store.json, *.key              the store's identity and its keys
cache/                                 whatever can be made again
"""

import os
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.ledger.entries import key_fingerprint
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord, newest_signed
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    give_to_owner,
    is_file,
    keep_owner,
    make_folder,
    names_in,
    sync_folder,
    write_whole,
)
from arcaeon_instrument._internal.store.keyring import INBOX_KEY_VARIABLE
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import Identity
from arcaeon_instrument._internal.store.rules import (
    DATE,
    DAY_ENDS,
    LOCAL_COLLECTIONS,
    SEAL_NAMES,
    SIGNING_KEY_VARIABLE,
    SUBJECT_KEY_VARIABLE,
    find_key,
)
from arcaeon_instrument.errors import InvalidInputError

# These are left by desktops, version control, file servers and our own interrupted writes.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|Thumbs\.db|[Dd]esktop\.ini|\.directory|\.localized|\.git(ignore|keep|attributes)"
    r"|lost\+found|@eaDir|\.snapshot|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+|\.[0-9a-f]{16}\.draft"
)
_IN_LEDGERS = re.compile(r"(.+?)(\.jsonl|\.checkpoints)(\.lock|\.torn-[0-9a-f]{16})?")


class Keys(NamedTuple):
    """What a writer needs in order to write rows for this store."""

    store: str
    subject_key: bytes


class _Saved(msgspec.Struct):
    """The contents of `private/store.json`."""

    store: str
    subject_key: str | None  # This is the key's fingerprint.


class Layout:
    """The paths of one store, and the small files that say which ledgers and keys it has."""

    def __init__(self, root: Path, keyring: Path | None = None) -> None:
        self.root = root
        self.ledgers = root / "ledgers"
        self.private = root / "private"
        keep_owner(root, self.private)
        self.lock = self.private / "lock"
        self.content = self.private / "content"
        self.spool = self.private / "spool"
        self.owners = self.spool / "owners"
        self.torn = self.private / "torn"
        self._identity = self.private / "store.json"
        self._subject_key = self.private / "subject.key"
        self._signing_key = self.private / "signing.key"
        self._inbox_key = self.private / "inbox.key"
        self.content_key = self.private / "content.key"
        self.content_key_note = self.private / "content-key.txt"  # This says that the key is kept elsewhere.
        self.keyring = keyring or self.private / "keyring"
        self.public_keys = self.keyring / "content.pub"
        self.data_keys = self.keyring / "keys"
        self.cache = root / "cache"
        # Because of the markers, a deleted ledger is reported as missing, and its name is not used again.
        self._markers = self.private / "namespaces"

    def ledger(self, name: LedgerName) -> Path:
        return self.ledgers / f"{name}.jsonl"

    def day(self, namespace: str, day: str) -> Path:
        return self.content / namespace / f"{day}.jsonl"

    def days(self, namespace: str) -> list[Path]:
        folder = self.content / namespace
        return [folder / name for name in names_in(folder) if name.endswith(".jsonl")]

    def keys_of_day(self, namespace: str, day: str) -> Path:
        return self.data_keys / namespace / f"{day}.jsonl"

    def checkpoints(self, name: LedgerName) -> Path:
        return self.ledgers / f"{name}.checkpoints"

    def newest_checkpoint(self, name: LedgerName) -> CheckpointRecord | None:
        try:
            with snapshot_of(self.checkpoints(name)) as snapshot:
                return newest_signed(snapshot.lines_backward())
        except FileNotFoundError:
            return None

    def collection(self, collection: str) -> Path:
        """Return the folder of a collection of key-value data."""
        if collection == "days":
            return self.root / "days"
        if collection == "openings":
            return self.ledgers / "days"
        return (self.private if collection in LOCAL_COLLECTIONS else self.spool) / collection

    def keep_day_end(self, namespace: str, day: str) -> None:
        """Remember the size of a day's content, which is about to be erased."""
        if is_file(self.day(namespace, day)):
            size = self.day(namespace, day).stat().st_size
            for folder in (self.spool, self.collection(DAY_ENDS)):
                make_folder(folder, PRIVATE_FOLDER)
            write_whole(self.collection(DAY_ENDS) / f"{namespace}.{day}", b"%d" % size, PRIVATE_FILE)

    def day_end(self, namespace: str, day: str) -> int:
        """Return the size that a day's content had when it was erased, or 0."""
        path = self.collection(DAY_ENDS) / f"{namespace}.{day}"
        size = path.read_bytes() if is_file(path) else b""
        return int(size) if re.fullmatch(rb"[0-9]{1,12}", size) else 0

    def writing(self, namespace: str) -> AbstractContextManager[None]:
        """Hold the lock that a namespace's writers hold for each append."""
        return locks.locked(locks.lock_path(self.ledger(LedgerName(namespace))))

    def journals(self, namespace: str) -> Path:
        return self.private / "journal" / namespace

    def journal_files(self, namespace: str) -> list[Path]:
        folder = self.journals(namespace)
        return [folder / name for name in names_in(folder) if is_file(folder / name)]

    def journaled(self) -> list[str]:
        """Return the namespaces that have ever had a journal."""
        return names_in(self.private / "journal")

    def tree_cache(self, name: LedgerName) -> Path:
        return self.cache / f"{name}.tree"

    def listed(self) -> list[LedgerName]:
        """Return the ledgers that have a file of rows or of checkpoints."""
        files = map(os.path.splitext, os.listdir(self.ledgers) if self.ledgers.is_dir() else [])
        names = {LedgerName.parse(stem) for stem, suffix in files if suffix in (".jsonl", ".checkpoints")}
        return sorted(name for name in names if name and self._has_traces(name))

    def marked(self) -> list[LedgerName]:
        """Return the ledger that each marker names."""
        # A name that starts with a dot is a draft, which may be torn.
        markers = [each for each in names_in(self._markers) if not each.startswith(".")]
        return [name for marker in markers if (name := self._marker(marker))]

    def unrecognised(self) -> list[str]:
        """Describe the files and folders that lie among the records, and that no listing includes."""
        # Content is listed first. A namespace gets its content after its ledger, so a new one is no stray.
        with_content = _entries(self.content)
        namespaces = {name.namespace for name in self.marked() + self.listed()}
        found: dict[Path, str] = {}
        for path in _entries(self.ledgers):
            is_expected = path.is_dir() if path == self.collection("openings") else _belongs_to_a_ledger(path)
            if not is_expected:
                found[path] = "is not a ledger or a file of checkpoints"
        for collection, pattern in SEAL_NAMES.items():
            found |= _strays(self.collection(collection), pattern, "part of a day seal")
        for path in with_content:
            if path.name in namespaces and path.is_dir():
                found |= _strays(path, rf"{DATE}\.jsonl", "a day's content")
            else:
                found[path] = "is not the content of any ledger"
        for path in _entries(self._markers):
            name = self._marker(path.name) if is_file(path) else None
            if name is None or name.namespace.lower() != path.name:
                found[path] = "does not name a ledger of that namespace"
        return [f"{path.relative_to(self.root).as_posix()!a} {fault}" for path, fault in found.items()]

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]:
        """Return the size of each namespace's newest ledger file. This is polled, so it avoids pathlib."""
        wanted = set(namespaces)
        newest: dict[str, tuple[int, str]] = {}
        for file_name in names_in(self.ledgers):
            if file_name.endswith(".jsonl"):
                stem = file_name.removesuffix(".jsonl")
                name = LedgerName.parse(stem) if "@" in stem else (stem, 1)
                if name and name[0] in wanted and name[1] > newest.get(name[0], (0,))[0]:
                    newest[name[0]] = (name[1], file_name)
        folder, sizes = os.fspath(self.ledgers), {}
        for namespace, (generation, file_name) in newest.items():
            try:
                sizes[LedgerName(namespace, generation)] = os.stat(f"{folder}/{file_name}").st_size
            except FileNotFoundError:
                continue
        return sizes

    def newest(self, namespace: str) -> LedgerName | None:
        """Return the ledger that the namespace writes to, whether or not its file is still there."""
        name = self._marker(namespace.lower())
        if name and name.namespace != namespace:
            raise InvalidInputError(
                f"the namespace {namespace!r} differs only in case from {name.namespace!r}, "
                f"which {self.root} already has; use that spelling, or another name"
            )
        following = name.next() if name else LedgerName(namespace)
        while self._has_traces(following):
            name, following = following, following.next()
        return name

    def mark(self, name: LedgerName) -> None:
        """Remember that this is its namespace's newest ledger."""
        if self._marker(name.namespace.lower()) != name:
            with suppress(FileNotFoundError):
                sync_folder(self.ledgers)  # Whoever made the ledger may have died before this step.
            write_whole(self._markers / name.namespace.lower(), f"{name}\n".encode(), PRIVATE_FILE)

    def make_folders(self) -> None:
        make_folder(self.ledgers)
        make_folder(self.private, PRIVATE_FOLDER)

    def sync_way_to_content(self, namespace: str) -> None:
        """Sync every folder above a namespace's content. Whoever made one may have died before syncing it."""
        for folder in (self.content / namespace, self.content, self.private, self.root):
            sync_folder(folder)
        with suppress(PermissionError):  # This user may not be allowed to read the parent.
            sync_folder(self.root.parent)

    def has_identity(self) -> bool:
        return os.access(self._identity, os.R_OK)

    def identity(self) -> Keys:
        """Return the store's id and subject key, and make them on first use. The caller holds `lock`."""
        saved = self._saved() if self._identity.exists() else _Saved(os.urandom(16).hex(), None)
        if saved.subject_key is None:
            first = find_key(SUBJECT_KEY_VARIABLE, self._subject_key) or _make_key(self._subject_key)
            self.become(Identity(saved.store, key_fingerprint(first)))
        return Keys(self._saved().store, self._required_subject_key())

    def check_subject_key(self) -> None:
        """Raise if the store has a subject key, and this host lacks it or has another."""
        if self._identity.exists() and self._saved().subject_key:
            self._required_subject_key()

    def _required_subject_key(self) -> bytes:
        key = self.subject_key()
        if key is None:
            raise InvalidInputError(
                f"the subject key of {self.root} is missing; "
                f"restore {self._subject_key} or set {SUBJECT_KEY_VARIABLE}"
            )
        return key

    def saved_identity(self) -> Identity:
        return Identity(*msgspec.structs.astuple(self._saved()))

    def become(self, identity: Identity) -> None:
        """Set up the private part of a store that has this identity."""
        self.private.chmod(PRIVATE_FOLDER)
        write_whole(self.private / ".gitignore", b"*\n", PRIVATE_FILE)
        make_folder(self.content, PRIVATE_FOLDER)
        make_folder(self._markers, PRIVATE_FOLDER)
        for name in self.listed():
            self.mark(name)
        write_whole(self._identity, msgspec.json.encode(_Saved(*identity)) + b"\n", PRIVATE_FILE)

    def subject_key(self) -> bytes | None:
        key = find_key(SUBJECT_KEY_VARIABLE, self._subject_key)
        if key and self._identity.exists() and self._saved().subject_key not in (None, key_fingerprint(key)):
            raise InvalidInputError(
                f"{self.root} was made with another subject key; check {SUBJECT_KEY_VARIABLE} "
                f"and {self._subject_key}"
            )
        return key

    def signing_seed(self, *, create: bool) -> bytes | None:
        seed = find_key(SIGNING_KEY_VARIABLE, self._signing_key)
        if seed or not create:
            return seed
        with locks.locked(self.lock):
            if self._signing_key.exists():
                return self._signing_key.read_bytes().strip()
            return _make_key(self._signing_key)

    def inbox_keys(self, create: bool) -> list[bytes]:
        """Return the inbox key that was supplied, and the store's own. The caller holds the inbox's lock."""
        supplied = find_key(INBOX_KEY_VARIABLE, None)
        if self._inbox_key.exists():
            kept = self._inbox_key.read_bytes().strip()
        else:
            kept = _make_key(self._inbox_key) if create and not supplied else b""
        return [key for key in (supplied, kept) if key]

    def make_cache(self) -> None:
        if not self.cache.is_dir():
            self.cache.mkdir(PRIVATE_FOLDER, exist_ok=True)
            give_to_owner(self.cache)
            write_whole(self.cache / ".gitignore", b"*\n", PRIVATE_FILE)

    def keep_torn(self, digest: str, fragment: bytes) -> None:
        make_folder(self.torn, PRIVATE_FOLDER)
        write_whole(self.torn / digest, fragment, PRIVATE_FILE)

    def _saved(self) -> _Saved:
        try:
            return msgspec.json.decode(self._identity.read_bytes(), type=_Saved)
        except msgspec.DecodeError as error:
            raise InvalidInputError(f"{self._identity} is damaged ({error}); restore it") from None

    def _has_traces(self, name: LedgerName) -> bool:
        """Return whether a ledger has rows or checkpoints. An empty checkpoint file is no trace of one."""
        try:
            return self.ledger(name).exists() or self.checkpoints(name).stat().st_size > 0
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _marker(self, file_name: str) -> LedgerName | None:
        try:
            return LedgerName.parse((self._markers / file_name).read_text("ascii", "replace").strip())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None


def _make_key(kept_at: Path) -> bytes:
    key = os.urandom(32).hex().encode()
    write_whole(kept_at, key + b"\n", PRIVATE_FILE)
    return key


def _entries(folder: Path) -> list[Path]:
    """Return what is in a folder, apart from litter."""
    return [folder / name for name in names_in(folder) if not _LITTER.fullmatch(name)]


def _is_other_than_a_file(path: Path) -> bool:
    """Return False also if the path has been removed since it was listed."""
    return not is_file(path) and os.path.lexists(path)


def _strays(folder: Path, pattern: str, expected: str) -> dict[Path, str]:
    """Describe what is in `folder`, apart from the files whose names match `pattern`."""
    return {
        path: f"is not {expected}"
        for path in _entries(folder)
        if not re.fullmatch(pattern, path.name) or _is_other_than_a_file(path)
    }


def _belongs_to_a_ledger(path: Path) -> bool:
    parts = _IN_LEDGERS.fullmatch(path.name)
    return bool(parts and LedgerName.parse(parts[1])) and not _is_other_than_a_file(path)
