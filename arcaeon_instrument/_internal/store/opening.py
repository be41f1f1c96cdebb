"""Opening the store that a location names, and reading a whole store in order to copy it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.ledger.encryption import WrappedKey
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.folder.store import FolderStore
from arcaeon_instrument._internal.store.keyring import read_content_keys
from arcaeon_instrument._internal.store.protocol import Copy, KeyringCopy, Store
from arcaeon_instrument._internal.store.rules import LOCAL_COLLECTIONS, SEAL_NAMES, Opener
from arcaeon_instrument.errors import InvalidInputError

DEFAULT_STORE = "agent-audit"


# A URL that has been through `Path` has only one of its two slashes.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,30}):(?://|/(?=.*@))")
_QUOTED = re.compile(r"""(["'])(.*)\1""")  # Docker's --env-file leaves the quotes around a value.
_KEYWORDS = re.compile(r"(?:^|\s)(?:password|dbname)\s*=")
# These would otherwise become folders, some with a password in their name.
_MISSPELT_URL = re.compile(
    r"""(?i)[\s"']*([a-z][a-z+]+:/|postgres[\w+]*([:;]|//)|[\w+]+;?//.*@|\w+:[^/\\]+@)"""
)
_UNRESOLVED = re.compile(r"\$\{[A-Za-z_][^}]*\}|\$\([A-Z_][A-Z0-9_]*\)|\A\$[A-Z_][A-Z0-9_]*(/|\Z)|\Aarn:aws")


def chosen_location(given: str | os.PathLike[str] | None, default: str = DEFAULT_STORE) -> str:
    """Return the location that was given, or else the one in `ARCAEON_STORE`, or else the default.

    An empty value is refused. It comes from a setting that went missing on the way, and falling back to the
    default would put the records where nobody looks for them.
    """
    source = "ARCAEON_STORE" if given is None else "the store's location"
    text = os.environ.get("ARCAEON_STORE", default) if given is None else os.fspath(given)
    if not text.strip().strip("\"'"):
        raise InvalidInputError(f"{source} is empty; give a folder or a postgresql:// URL")
    if _UNRESOLVED.search(text):
        raise InvalidInputError(f"{source} has a reference that nothing has replaced; give the value itself")
    return text


def open_store(location: str | os.PathLike[str] | None = None) -> Store:
    """Return the store at a folder's path or a database's URL.

    This touches nothing, because a store is made by its first row. No error quotes a URL, since it may hold a
    password.
    """
    text = chosen_location(location)
    if _KEYWORDS.search(text):
        raise InvalidInputError("write a database's settings as a URL: postgresql://user@host/name")
    if not _URL.search(text):
        if _MISSPELT_URL.match(text):
            raise InvalidInputError(
                "the store looks like a misspelt URL; write postgresql://user@host/name, "
                "or start a folder's name with ./"
            )
        return FolderStore(Path(text).expanduser())
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2]
    if not (url := _URL.match(text)):
        raise InvalidInputError("a store's URL starts with postgresql://, and this has something before that")
    if url[1].lower().partition("+")[0] not in ("postgresql", "postgres"):
        raise InvalidInputError(f"a store is a folder or a postgresql:// URL, not {url[1]}://")
    if not find_spec("psycopg"):
        raise InvalidInputError("a database needs an extra: pip install 'arcaeon-instrument[postgres]'")
    with forks.postponed():
        from arcaeon_instrument._internal.store.postgres.store import PostgresStore

    return PostgresStore(f"postgresql://{text[url.end() :].strip()}")


def open_keyring(location: str) -> Store:
    """Return a store in order to read its keyring. The location may also be a copy of that folder alone."""
    store = open_store(location)
    if isinstance(store, FolderStore) and not store.keyring().public_keys():
        store = FolderStore(Path(store.location), is_only_a_keyring=True)
    if not store.keyring().public_keys():
        raise InvalidInputError(
            f"{store.location} has no keyring; name a copy of private/keyring, or a store"
        )
    return store


def is_url(text: str) -> bool:
    """Return whether this text names a database, and so may hold a password."""
    return bool(_URL.search(text) or _KEYWORDS.search(text) or _MISSPELT_URL.match(text))


def copy_of(store: Store) -> Copy:
    """Return a store's contents for `fill_from`. They are read as the result is consumed."""
    names = store.ledgers()

    def files_of(opener: Opener) -> Iterator[tuple[LedgerName, Iterable[bytes]]]:
        for name in names:
            with suppress(FileNotFoundError), opener(name) as snapshot:
                yield name, snapshot.chunks()

    namespaces = dict.fromkeys(name.namespace for name in names)
    content = ((namespace, line) for namespace in namespaces for line in store.stored_lines(namespace))
    return Copy(
        store.identity(),
        names,
        _key_values(store),
        files_of(store.checkpoints),
        files_of(store.snapshot),
        content,
        keyring_of(store),
    )


def keyring_of(store: Store) -> KeyringCopy:
    """Return a store's keyring. The data keys are read as the result is consumed."""
    keyring = store.keyring()

    def keys() -> Iterator[tuple[str, str, WrappedKey]]:
        for namespace in keyring.namespaces():
            for day in keyring.days(namespace):
                yield from ((namespace, day, key) for key in keyring.keys(namespace, day))

    kept_at = keyring.private_key_file
    private_keys = read_content_keys(kept_at) if kept_at and kept_at.exists() else []
    return KeyringCopy(keys(), keyring.public_keys(), private_keys)


def _key_values(store: Store) -> Iterator[tuple[str, str, bytes]]:
    """Yield the day seals first, starting with their index, since each vouches for what follows it."""
    others = set(store.collections()) - {*SEAL_NAMES, *LOCAL_COLLECTIONS}
    for collection in (*SEAL_NAMES, *sorted(others)):
        yield from values_in(store, collection)


def values_in(store: Store, collection: str) -> Iterator[tuple[str, str, bytes]]:
    values = store.key_values(collection)
    for name in sorted(values.names(), key=lambda name: name != "index.json"):
        if re.fullmatch(r"\w[\w.-]*", name) and (data := values.read(name)) is not None:
            yield collection, name, data
