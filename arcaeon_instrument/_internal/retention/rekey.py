"""Giving a store a new content key. It can be interrupted after any step, and then run again.

1. Write the key's file, with the new key first and the old ones after it. That file now reads everything.
2. Make the new public key the store's. From here on, writers wrap their data keys to it.
3. Wrap each existing data key to it too.
4. Take the old public keys out of the store, and remove a private key that the store itself kept.
5. Take the old keys out of the file.

No envelope is touched. Afterwards, old copies of the keyring can be read only with the old private key.
"""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from arcaeon_instrument._internal.ledger.encryption import ContentKey, wrap
from arcaeon_instrument._internal.store.files import sync_folder
from arcaeon_instrument._internal.store.keyring import (
    CONTENT_KEY_VARIABLE,
    read_content_keys,
    write_content_keys,
)
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError


class KeyChange:
    """Works out a change of key, and refuses one that is unsafe. The caller holds the sealing lock.

    `file` is where the new private key goes. With `is_first`, it is to be the first key that the operator
    holds. With `old_is_lost`, the content that needs the old key is given up.
    """

    def __init__(self, store: Store, file: Path, *, is_first: bool, old_is_lost: bool = False) -> None:
        self._store, self._keyring, self._file = store, store.keyring(), file
        self._current = self._keyring.public_keys()
        kept_at = self._keyring.private_key_file
        self._is_kept_in_store = file == kept_at
        kept = read_content_keys(kept_at) if kept_at and kept_at.exists() else []
        self._in_file = read_content_keys(file) if file.exists() else []
        self.new = self._new_key(may_adopt=is_first and (old_is_lost or not self._current), is_first=is_first)
        if is_first and self._current and not (kept or self._in_file or old_is_lost):
            raise InvalidInputError(
                f"{store.location} has a content key already; to replace it, use `content-key rotate`"
            )
        self._old = {key.public: key for key in (*self._in_file, *kept) if key.public != self.new.public}
        lacking = set() if old_is_lost else set(self._current) - {self.new.public, *self._old}
        if lacking:
            self._old |= {key.public: key for key in store.content_keys() if key.public in lacking}
        if still_lacking := lacking - self._old.keys():
            raise InvalidInputError(
                f"this needs the private half of {min(still_lacking)!a:.80}; "
                f"give its file as {CONTENT_KEY_VARIABLE}"
            )

    def _new_key(self, *, may_adopt: bool, is_first: bool) -> ContentKey:
        """Returns the key of a change that was interrupted or prepared, and otherwise a fresh key."""
        in_file = [key.public for key in self._in_file]
        is_in_use = bool(self._current) and self._current[0] in in_file
        if len(in_file) > 1 and is_in_use:
            return self._in_file[0]
        if not in_file or self._is_kept_in_store:
            return ContentKey()
        if len(in_file) == 1 and (may_adopt or (is_first and is_in_use)):
            return self._in_file[0]
        # A key that was once retired must not come back, since old copies of the keyring are wrapped to it.
        holds = "is the store's current key" if is_in_use else "holds another key"
        raise InvalidInputError(f"{self._file} {holds}; name a new file")

    def prepare(self) -> None:
        """Does step 1. The store stays as it is."""
        self._write([self.new, *self._old.values()])
        sync_folder(self._file.parent)  # An earlier attempt may have been cut short before this.

    def carry_out(self) -> Counter[str]:
        """Returns how many data keys were "rewrapped", and how many were "unreadable" and so left."""
        self.prepare()
        both = list(dict.fromkeys([self.new.public, *self._current]))
        self._keyring.set_public_keys(both, replacing=self._current)
        counts: Counter[str] = Counter()
        for namespace in self._keyring.namespaces():
            for day in self._keyring.days(namespace):
                counts += self._rewrap(namespace, day)
        self._keyring.set_public_keys(both[:1], replacing=both)
        if not self._is_kept_in_store:
            self._keyring.give_up_private_key()
        self._remove_drafts()
        self._write([self.new])
        return counts

    def _rewrap(self, namespace: str, day: str) -> Counter[str]:
        stale = [key for key in self._keyring.keys(namespace, day) if key.wrapped_to != self.new.public]
        rewrapped = []
        for key in stale:
            if key.wrapped_to in self._old and (secret := self._old[key.wrapped_to].unwrap(key)):
                rewrapped.append(wrap(key.id, key.subjects, secret, self.new.public))
        # This is called even with no keys, because an earlier attempt may not have made its change durable.
        self._keyring.update(namespace, day, rewrapped)
        return Counter(rewrapped=len(rewrapped), unreadable=len(stale) - len(rewrapped))

    def _write(self, keys: list[ContentKey]) -> None:
        if [key.public for key in keys] != [key.public for key in self._in_file]:
            write_content_keys(self._file, keys)
            self._in_file = keys

    def _remove_drafts(self) -> None:
        """Removes the copies of the old keys that an interrupted write has left beside a key's file."""
        for folder in {each.parent for each in (self._file, self._keyring.private_key_file) if each}:
            for draft in folder.glob(".*.draft"):
                with suppress(InvalidInputError, FileNotFoundError):
                    if any(key.public in self._old for key in read_content_keys(draft)):
                        draft.unlink()
            sync_folder(folder)
