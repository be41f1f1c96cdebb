"""A folder's keyring: the public content key, and a file of wrapped data keys for each namespace and day.

Writers only append to those files, and a later line about a key replaces an earlier one. An erasure or a
rotation replaces a whole file, under the lock that the namespace's writers hold. Each writer checks its file
before every append, and forgets its keys when the file has been replaced.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.ledger.encryption import (
    ContentKey,
    DataKey,
    Encrypter,
    WrappedKey,
    clear_header,
    new_data_key,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    AppendFile,
    is_file,
    make_folder,
    names_in,
    read_at,
    sync_folder,
    write_whole,
)
from arcaeon_instrument._internal.store.folder.layout import Layout
from arcaeon_instrument._internal.store.keyring import (
    changed_meanwhile,
    expected_public_keys,
    find_content_keys,
    key_to_wrap_to,
    write_content_keys,
)
from arcaeon_instrument._internal.store.protocol import KeyringCopy, StoredLine, WouldBlock
from arcaeon_instrument._internal.store.rules import DATE
from arcaeon_instrument.errors import InvalidInputError

_MOST_SPARE_KEYS = 16
_MOST_INDEXED_FILES = 4

_LINE_START = b'{"id":"'
_ID_IN_LINE = slice(len(_LINE_START), len(_LINE_START) + 32)
_KEPT_ELSEWHERE = b"The private content key of this store is kept outside it.\n"

_encode_lines = msgspec.json.Encoder().encode_lines
_decode_key = msgspec.json.Decoder(WrappedKey).decode


class FolderKeyring:
    """The methods of this class are described at `protocol.Keyring`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.private_key_file = layout.content_key
        self._indexes: BoundedDict[tuple[str, str], _KeyIndex] = BoundedDict(_MOST_INDEXED_FILES)

    def public_keys(self) -> list[str]:
        path = self._layout.public_keys
        return path.read_text("ascii", "replace").split() if is_file(path) else []

    def namespaces(self) -> list[str]:
        return [name for name in names_in(self._layout.data_keys) if LedgerName(name).is_valid()]

    def days(self, namespace: str) -> list[str]:
        names = names_in(self._layout.data_keys / namespace)
        return [name.removesuffix(".jsonl") for name in names if re.fullmatch(rf"{DATE}\.jsonl", name)]

    def keys(self, namespace: str, day: str) -> list[WrappedKey]:
        path = self._layout.keys_of_day(namespace, day)
        with suppress(FileNotFoundError), path.open("rb") as file:
            return list({key.id: key for key in map(_key_in, file) if key}.values())
        return []

    def find(self, namespace: str, day: str, key_id: str) -> WrappedKey | None:
        index = self._indexes.get((namespace, day))
        if index is None:
            index = self._indexes[namespace, day] = _KeyIndex(self._layout.keys_of_day(namespace, day))
        return index.find(key_id.encode())

    def set_public_keys(self, public_keys: Sequence[str], *, replacing: Sequence[str] = ()) -> None:
        layout = self._layout
        layout.make_folders()
        with locks.locked(layout.lock):
            if self.public_keys() != list(replacing):
                raise changed_meanwhile(str(layout.root))
            _write_public_keys(layout, public_keys)
        # A writer reads the public key and stores its keys under this lock, so taking it waits for them.
        for namespace in self.namespaces():
            with layout.writing(namespace):
                pass

    def give_up_private_key(self) -> None:
        _note_key_is_elsewhere(self._layout)
        self.private_key_file.unlink(missing_ok=True)
        sync_folder(self._layout.private)

    def add(self, namespace: str, day: str, keys: Sequence[WrappedKey]) -> None:
        layout = self._layout
        with layout.writing(namespace), closing(_open_for_adding(layout, namespace, day)) as file:
            if {key.wrapped_to for key in keys} - {_current_public_key(layout)}:
                raise changed_meanwhile(str(layout.root))
            file.append(_encode_lines(keys))
            file.sync()

    def close(self, namespace: str, day: str, ids: Collection[str]) -> None:
        self._rewrite(namespace, day, lambda key: key)

    def destroy(self, namespace: str, day: str, ids: Collection[str] | None) -> None:
        doomed = set(ids or ())
        self._rewrite(namespace, day, lambda key: None if ids is None or key.id in doomed else key)

    def update(self, namespace: str, day: str, keys: Sequence[WrappedKey]) -> None:
        by_id = {key.id: key for key in keys}
        # The subjects are the stored ones, because a writer may have put a spare key to use in the meantime.
        self._rewrite(namespace, day, lambda old: replace(by_id.get(old.id, old), subjects=old.subjects))

    def set_subjects(self, namespace: str, day: str, by_id: dict[str, list[str]]) -> None:
        self._rewrite(namespace, day, lambda old: replace(old, subjects=by_id.get(old.id, old.subjects)))

    def _rewrite(self, namespace: str, day: str, change: Callable[[WrappedKey], WrappedKey | None]) -> None:
        """Replace a day's file with the keys that `change` returns. Torn lines are dropped."""
        path = self._layout.keys_of_day(namespace, day)
        if not path.parent.is_dir():
            return
        with self._layout.writing(namespace):
            _remove_drafts(path.parent)
            if is_file(path):
                # This change of size makes each writer that has the file open look at it again.
                with closing(AppendFile(path)) as file:
                    file.append(b"\n")
                if kept := list(filter(None, map(change, self.keys(namespace, day)))):
                    write_whole(path, _encode_lines(kept), PRIVATE_FILE)
                else:
                    path.unlink()
            sync_folder(path.parent)


def _remove_drafts(folder: Path) -> None:
    """Remove what an interrupted `write_whole` left, since it may hold keys that are to be destroyed."""
    for name in names_in(folder):
        if name.endswith(".draft"):
            (folder / name).unlink(missing_ok=True)


def _key_in(line: bytes) -> WrappedKey | None:
    try:
        return _decode_key(line)
    except (ValueError, msgspec.MsgspecError):
        return None


class _KeyIndex:
    """Remembers where each key's first line is in one file. Whatever it finds is read from the file again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[bytes, int] = {}
        self._end = 0
        self._read_whole_at: tuple[int, int, int] | None = None  # This is the file's inode, size and time.

    def find(self, key_id: bytes) -> WrappedKey | None:
        try:
            with self._path.open("rb") as file:
                return self._at_known_offset(file, key_id) or self._search(file, key_id)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _search(self, file: BinaryIO, key_id: bytes) -> WrappedKey | None:
        """Read the lines that have been added. If the key is not there, the file may have been replaced."""
        if self._end:
            self._end = _note_offsets(file, self._end, self._offsets)
            if key := self._at_known_offset(file, key_id):
                return key
        found = os.fstat(file.fileno())
        state = (found.st_ino, found.st_size, found.st_mtime_ns)
        if state != self._read_whole_at:
            offsets: dict[bytes, int] = {}
            self._end = _note_offsets(file, 0, offsets)
            self._offsets, self._read_whole_at = offsets, state
        return self._at_known_offset(file, key_id)

    def _at_known_offset(self, file: BinaryIO, key_id: bytes) -> WrappedKey | None:
        offset = self._offsets.get(key_id)
        if offset is None:
            return None
        file.seek(offset)
        line = file.readline()
        return _key_in(line) if line[_ID_IN_LINE] == key_id else None


def _note_offsets(file: BinaryIO, offset: int, offsets: dict[bytes, int]) -> int:
    """Add the whole lines from `offset` on, and return where they end."""
    file.seek(offset)
    for line in file:
        if line.endswith(b"\n"):
            offsets.setdefault(line[_ID_IN_LINE], offset)
            offset += len(line)
    return offset


def prepare(layout: Layout) -> None:
    """Give a store its content key on first use. The caller holds the store's lock.

    The store takes the key that the environment names. Otherwise it makes one, and keeps the private half.
    """
    if is_file(layout.public_keys):
        return
    if named := expected_public_keys() or [key.public for key in find_content_keys(None)]:
        _note_key_is_elsewhere(layout)
    elif layout.content_key_note.exists():
        raise _lost_keyring(layout)  # A new key here would be a private key in a store that must have none.
    else:
        if not layout.content_key.exists():
            write_content_keys(layout.content_key, [ContentKey()])
        sync_folder(layout.private)  # Whoever made the file may have died before this step.
        named = [key.public for key in find_content_keys(layout.content_key)]
    _write_public_keys(layout, named[:1])


def check_public_key(layout: Layout) -> None:
    """Raise if a writer would refuse the store's public key, or its absence."""
    if is_file(layout.public_keys):
        _current_public_key(layout)
    elif layout.content_key_note.exists() and not (expected_public_keys() or find_content_keys(None)):
        raise _lost_keyring(layout)


def _current_public_key(layout: Layout) -> str:
    public_keys = FolderKeyring(layout).public_keys()
    if public_keys and (public_key := key_to_wrap_to(public_keys, str(layout.root))):
        return public_key
    raise _lost_keyring(layout)


def _lost_keyring(layout: Layout) -> InvalidInputError:
    return InvalidInputError(f"{layout.public_keys} is missing or empty; restore the keyring from its backup")


def name_subjects(
    layout: Layout, namespace: str, lines_of_days: Callable[[Collection[str]], Iterable[StoredLine]]
) -> None:
    """Put back the subjects of keys whose second line a power cut took.

    This comes before envelopes are retired. Afterwards, only the keyring can lead an erasure to their keys.
    """
    keyring = FolderKeyring(layout)
    for day in keyring.days(namespace):
        unnamed = {key.id for key in keyring.keys(namespace, day) if key.subjects is None}
        found = {}
        for stored in lines_of_days([day]) if unnamed else ():
            header = clear_header(stored.line)
            if header and header.subjects and header.key in unnamed:
                found[header.key] = header.subjects
        if found:
            keyring.set_subjects(namespace, day, found)


def fill(layout: Layout, copy: KeyringCopy) -> None:
    """Give a new folder the keyring of another store."""
    for (namespace, day), of_day in groupby(copy.keys, lambda each: each[:2]):
        if not (LedgerName(namespace).is_valid() and re.fullmatch(DATE, day)):
            raise InvalidInputError(f"the keyring has keys under {namespace!a:.80} and {day!a:.80}")
        path = layout.keys_of_day(namespace, day)
        _make_folders(layout, path.parent)
        write_whole(path, _encode_lines([key for _, _, key in of_day]), PRIVATE_FILE)
    if copy.private_keys:
        write_content_keys(layout.content_key, copy.private_keys)
    elif copy.public_keys:
        _note_key_is_elsewhere(layout)
    if copy.public_keys:
        _write_public_keys(layout, copy.public_keys)


def _write_public_keys(layout: Layout, public_keys: Iterable[str]) -> None:
    _make_folders(layout)
    write_whole(layout.public_keys, "".join(f"{key}\n" for key in public_keys).encode(), PRIVATE_FILE)


def _note_key_is_elsewhere(layout: Layout) -> None:
    write_whole(layout.content_key_note, _KEPT_ELSEWHERE, PRIVATE_FILE)


def _make_folders(layout: Layout, *more: Path) -> None:
    for folder in (layout.keyring, layout.data_keys, *more):
        make_folder(folder, PRIVATE_FOLDER)


class KeyWriter:
    """Supplies one writer with the data keys of one day. The caller holds the namespace's lock.

    A key has to be on disk before its first envelope is written. So that a new subject does not cost a sync,
    keys are stored in growing batches, with no subjects yet. When such a spare key is put to use, a second
    line names its subjects. Nobody waits for that line, because each envelope names the subjects too.
    """

    def __init__(self, layout: Layout, namespace: str) -> None:
        self._layout, self._namespace = layout, namespace
        self._file: AppendFile | None = None
        self._spares: list[DataKey] = []
        self._batch = 1
        self.encrypter = Encrypter(self._new_key)
        self.may_wait = True  # If this is false, an append that needs a sync raises `WouldBlock`.

    def is_current(self, *, quickly: bool) -> bool:
        """Return False if the keys in use may have been closed or destroyed.

        The slower check also notices that someone has simply deleted the file.
        """
        file = self._file
        if file is None or file.size == (
            os.lseek(file.fd, 0, os.SEEK_END) if quickly else file.size_if_kept()
        ):
            return True
        size = file.size_now()
        if size is None or size < file.size:
            return False
        file.size = size
        end_line(file)
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _new_key(self, day: str, subjects: list[str] | None) -> DataKey:
        if self._file and self._spares:
            spare = self._spares.pop()
            stored = replace(spare.stored, subjects=subjects)
            self._file.append(_encode_lines([stored]))
            return DataKey(stored, spare.cipher)
        if not self.may_wait:
            raise WouldBlock
        file = self._file = self._file or _open_for_adding(self._layout, self._namespace, day)
        # The namespace's folder exists by now, so a rotation that changes this key will wait for this writer.
        public_key = _current_public_key(self._layout)
        key = new_data_key(public_key, subjects)
        spares = [new_data_key(public_key, None) for _ in range(self._batch - 1)]
        file.append(_encode_lines([each.stored for each in (key, *spares)]))
        file.sync()
        self._spares = spares
        self._batch = min(self._batch * 2, _MOST_SPARE_KEYS)
        return key


def _open_for_adding(layout: Layout, namespace: str, day: str) -> AppendFile:
    path = layout.keys_of_day(namespace, day)
    _make_folders(layout, path.parent)
    file = AppendFile(path, create_mode=PRIVATE_FILE)
    try:
        # Whoever made or replaced the file may have died before its name was durable.
        sync_folder(path.parent)
        if not file.size:
            for folder in (layout.data_keys, layout.keyring, layout.private):
                sync_folder(folder)
        end_line(file)
    except BaseException:
        file.close()
        raise
    return file


def end_line(file: AppendFile) -> None:
    """End a torn line, so that it does not run into the next one."""
    if file.size and read_at(file.fd, file.size - 1, 1) != b"\n":
        file.append(b"\n")
