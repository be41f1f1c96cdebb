"""What the witness server remembers, and the rules by which that changes.

A witness's folder holds its signing key and a SQLite database. After `Database`, this module has three
parts: the bearer keys that give access, the checkpoints that are cosigned, and Arcaeon's pins. It needs no
web framework, so the `witness` commands can manage keys without one.

The witness holds only fingerprints. It stores nothing when it is shown the same rows again.
"""

import json
import os
import re
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import Head
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.merkle import EMPTY_ROOT, check_consistency
from arcaeon_instrument._internal.proof.notes import (
    COSIGNER,
    LOG,
    BadNote,
    Checkpoint,
    Consistency,
    Key,
    Note,
    Origin,
    Signature,
    Signer,
    to_base64,
)
from arcaeon_instrument._internal.proof.witnesses import TWO_STORES_ADVICE
from arcaeon_instrument._internal.proof.witnesses.pins import GENESIS, is_pin_of, next_pin
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import PRIVATE_FILE, PRIVATE_FOLDER, make_folder, write_whole
from arcaeon_instrument.errors import InvalidInputError, WitnessRefusedError

PAGE = 5000
VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE keys (id TEXT PRIMARY KEY, digest BLOB NOT NULL UNIQUE, scopes TEXT NOT NULL,
                   writes INTEGER NOT NULL);
CREATE TABLE logs (origin TEXT PRIMARY KEY, namespace TEXT NOT NULL, store TEXT, vkey TEXT NOT NULL,
                   origin_hash TEXT NOT NULL UNIQUE, size INTEGER NOT NULL, root BLOB NOT NULL, note TEXT);
CREATE INDEX logs_of_store ON logs (store, namespace);
CREATE TABLE sightings (seq INTEGER PRIMARY KEY, namespace TEXT NOT NULL, origin TEXT NOT NULL,
                        size INTEGER NOT NULL, root BLOB NOT NULL, time INTEGER NOT NULL);
CREATE INDEX sightings_of_namespace ON sightings (namespace);
CREATE TABLE pins (seq INTEGER PRIMARY KEY, namespace TEXT NOT NULL, ledger TEXT NOT NULL, pin TEXT NOT NULL);
CREATE INDEX pins_of_namespace ON pins (namespace);
CREATE INDEX pins_of_ledger ON pins (ledger);
PRAGMA user_version = {VERSION};
COMMIT;
"""
# This index came later than version 1. It changes no data, so it is added whenever a database is opened.
_LATER_INDEX = "CREATE INDEX IF NOT EXISTS logs_of_namespace ON logs (namespace)"


class Database:
    """An open witness folder. Every commit is synced before it returns.

    With `create`, a witness called `name` is made if the folder holds none.
    """

    def __init__(self, folder: Path, *, create: bool = False, name: str | None = None) -> None:
        key_file = folder / "witness.key"
        path = folder / "witness.db"
        if create:
            make_folder(folder.absolute(), PRIVATE_FOLDER)
            with locks.locked(folder / "lock"):
                if not key_file.exists() and not path.exists():
                    _create_witness(key_file, path, name or f"arcaeon-witness/{os.urandom(4).hex()}")
        # An empty database beside an old key would let the witness cosign a second history of every log.
        if not (key_file.exists() and path.exists()):
            has_one = key_file.exists() or path.exists()
            hint = "restore what is missing" if has_one else "run `witness add-key` first"
            raise InvalidInputError(f"{folder} needs both witness.key and witness.db; {hint}")
        try:
            own_name, secret = key_file.read_text("utf-8").split()
            self.signer = Signer(own_name, COSIGNER, bytes.fromhex(secret))
            self._connection = _connect(path)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        except (ValueError, sqlite3.Error) as error:
            raise InvalidInputError(f"the witness in {folder} is damaged: {error}") from None
        if version != VERSION:
            raise InvalidInputError(f"{path} is damaged, or from a later release (version {version})")
        if name not in (None, own_name):
            raise InvalidInputError(f"this witness is named {own_name}, and a key cannot be renamed")
        self._connection.execute(_LATER_INDEX)
        self._lock = threading.Lock()

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """Run a transaction. With `writes`, nothing that it reads can change before it commits."""
        with self._lock, self._connection as connection:
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def close(self) -> None:
        self._connection.close()


def _create_witness(key_file: Path, path: Path, name: str) -> None:
    secret = os.urandom(32)
    Signer(name, COSIGNER, secret)  # This refuses a bad name before anything is written.
    path.touch(PRIVATE_FILE)
    connection = _connect(path)
    connection.executescript(_SCHEMA)
    connection.close()
    write_whole(key_file, f"{name} {secret.hex()}\n".encode(), PRIVATE_FILE)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
    return connection


# Bearer keys

_SCOPE = re.compile(r"[A-Za-z0-9._/-]{1,200}\*?|\*")


class Grant(NamedTuple):
    """What one bearer key may do. Each scope is a namespace, or the start of one followed by `*`."""

    id: str
    scopes: list[str]
    writes: bool

    def covers(self, namespace: str) -> bool:
        return any(fnmatchcase(namespace, scope) for scope in self.scopes)

    def require(self, namespace: str, *, to_write: bool = False) -> None:
        if not self.covers(namespace) or (to_write and not self.writes):
            raise Refusal(403, f"this key may not {'write to' if to_write else 'read'} that namespace")


def checked_scopes(scopes: Sequence[str]) -> list[str]:
    for scope in scopes:
        if not _SCOPE.fullmatch(scope):
            raise InvalidInputError(f"{scope!r} is not a namespace, or the start of one followed by *")
    return list(scopes)


def add_key(database: Database, scopes: list[str], *, writes: bool) -> str:
    """Make a bearer key and return it. Only its digest is stored."""
    key_id = secrets.token_hex(4)
    key = f"awk_{key_id}_{secrets.token_hex(24)}"
    with database.transaction(writes=True) as connection:
        connection.execute(
            "INSERT INTO keys VALUES (?, ?, ?, ?)", (key_id, _digest(key), " ".join(scopes), writes)
        )
    return key


def revoke_key(database: Database, key_id: str) -> None:
    with database.transaction(writes=True) as connection:
        if not connection.execute("DELETE FROM keys WHERE id = ?", (key_id,)).rowcount:
            raise InvalidInputError("no key has that id; `witness keys` lists them")


def grants(database: Database) -> list[Grant]:
    with database.transaction() as connection:
        found = connection.execute("SELECT id, scopes, writes FROM keys ORDER BY rowid")
        return [Grant(key_id, scopes.split(), bool(writes)) for key_id, scopes, writes in found]


def grant_for(database: Database, authorization: str) -> Grant:
    """Return the grant of the key in an `Authorization` header, or refuse the request."""
    scheme, _, key = authorization.partition(" ")
    with database.transaction() as connection:
        found = connection.execute(
            "SELECT id, scopes, writes FROM keys WHERE digest = ?", (_digest(key),)
        ).fetchone()
    if scheme.lower() != "bearer" or not found:
        raise Refusal(401, "a bearer key of this witness is needed")
    return Grant(found[0], found[1].split(), bool(found[2]))


def _digest(key: str) -> bytes:
    return sha256(key.strip().encode()).digest()


# Checkpoints (c2sp.org/tlog-witness)


def enrol(database: Database, grant: Grant, key: Key, *, take_over: bool = False) -> None:
    """Register a log's key. The first key of an origin stays its key for good.

    A log that is not one of our ledgers has its whole origin as its namespace.
    """
    if key.kind != LOG:
        raise Refusal(400, "that is not a log's key")
    origin = Origin.parse(key.name)
    namespace = origin.ledger.namespace if origin else key.name
    grant.require(namespace, to_write=True)
    origin_hash = sha256(key.name.encode()).hexdigest()
    log = (key.name, namespace, origin and origin.store, str(key), origin_hash, EMPTY_ROOT)
    with database.transaction(writes=True) as connection:
        if origin and not take_over:
            _refuse_second_store(connection, namespace, origin.store)
        connection.execute("INSERT OR IGNORE INTO logs VALUES (?, ?, ?, ?, ?, 0, ?, NULL)", log)
        (enrolled,) = connection.execute("SELECT vkey FROM logs WHERE origin = ?", (key.name,)).fetchone()
        if enrolled != str(key):
            raise Refusal(409, "that origin is enrolled with another key")


def _refuse_second_store(connection: sqlite3.Connection, namespace: str, store: str) -> None:
    """Refuse a store that is new to a namespace which another store has published.

    Otherwise the two would get one history, and neither would verify against it.
    """
    query = "SELECT store FROM logs WHERE namespace = ? AND store IS NOT NULL ORDER BY rowid"
    known = [each for (each,) in connection.execute(query, (namespace,))]
    if known and store not in known:
        raise Refusal(
            409,
            f"it knows the namespace {namespace} under another store, {known[-1]}. {TWO_STORES_ADVICE}. "
            "If this store replaces that one on purpose, run `pin --take-over` once",
        )


def add_checkpoint(database: Database, request: Consistency) -> Signature:
    """Cosign a checkpoint that extends the one held. The checks come in the specification's order."""
    old, proof, note = request
    origin, size, root = Checkpoint.in_note(note)
    with database.transaction(writes=True) as connection:
        query = "SELECT namespace, vkey, size, root, note FROM logs WHERE origin = ?"
        log = connection.execute(query, (origin,)).fetchone()
        if log is None:
            raise Refusal(404, "unknown origin")
        namespace, vkey, held_size, held_root, held_note = log
        signature = _signature_of(Key.parse(vkey), note)
        if old > size:
            raise Refusal(400, "the old size exceeds the new one")
        if old != held_size:
            raise Refusal(409, str(held_size), "text/x.tlog.size")
        from_nothing = not old and not proof and (size > 0 or root == EMPTY_ROOT)
        if not (from_nothing or check_consistency(old, size, proof, held_root, root)):
            raise Refusal(422, "this checkpoint does not extend the last one")
        now = int(time.time())
        cosignature = database.signer.cosign(note.text, now)
        if held_note and size == held_size:
            return cosignature  # These rows are on record already.
        cosigned = str(Note(note.text, (signature, cosignature)))
        connection.execute(
            "UPDATE logs SET size = ?, root = ?, note = ? WHERE origin = ?", (size, root, cosigned, origin)
        )
        connection.execute(
            "INSERT INTO sightings VALUES (NULL, ?, ?, ?, ?, ?)", (namespace, origin, size, root, now)
        )
    return cosignature


def newest_note(database: Database, origin_hash: str) -> str:
    """Return the newest cosigned checkpoint of the log whose origin has this SHA-256."""
    with database.transaction() as connection:
        found = connection.execute("SELECT note FROM logs WHERE origin_hash = ?", (origin_hash,)).fetchone()
    if not (found and found[0]):
        raise Refusal(404, "no checkpoint of that origin")
    return str(found[0])


def checkpoint_history(database: Database, namespace: str, after: int) -> dict[str, Any]:
    """Return a page of the checkpoints that were cosigned in a namespace, from whatever store."""
    query = """SELECT seq, origin, size, root, time FROM sightings
               WHERE namespace = ? AND seq > ? ORDER BY seq LIMIT ?"""
    with database.transaction() as connection:
        rows = connection.execute(query, (namespace, after, PAGE)).fetchall()
    seen = [
        {"origin": origin, "size": size, "root": to_base64(root), "time": at}
        for _, origin, size, root, at in rows
    ]
    return {"checkpoints": seen, "next": rows[-1][0] if len(rows) == PAGE else None}


def namespaces_of(database: Database, grant: Grant, store: str) -> dict[str, Any]:
    """Return those of a store's witnessed namespaces that the grant may read."""
    with database.transaction() as connection:
        found = connection.execute(
            "SELECT DISTINCT namespace FROM logs WHERE store = ? AND size > 0", (store,)
        )
        return {"namespaces": [namespace for (namespace,) in found if grant.covers(namespace)]}


def _signature_of(key: Key, note: Note) -> Signature:
    try:
        if signature := key.signature_on(note):
            return signature
    except BadNote:
        pass
    raise Refusal(403, "the checkpoint is not signed by the origin's key")


# Arcaeon's pins. All the generations of a namespace share one chain of pins.


class PinRequest(msgspec.Struct):
    namespace: str
    rows: Annotated[int, msgspec.Meta(gt=0, lt=1 << 62)]
    # The strict pattern keeps clients from storing content here.
    chain: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


def namespace_of(ledger: str, grant: Grant, *, to_write: bool = False) -> str:
    """Return the namespace in a ledger's name, after checking that the grant covers it."""
    name = LedgerName.parse(ledger)
    if name is None:
        raise Refusal(400, "that is not a namespace")
    grant.require(name.namespace, to_write=to_write)
    return name.namespace


def add_pin(database: Database, grant: Grant, asked: PinRequest) -> Row:
    """Store a pin and return it. If that head is the newest pin already, return the stored pin."""
    namespace = namespace_of(asked.namespace, grant, to_write=True)
    with database.transaction(writes=True) as connection:
        now = clock.now_to_the_second()
        head = Head(asked.chain, asked.rows, now)
        seq, latest = _newest_pin(connection, "ledger", asked.namespace)
        if latest and is_pin_of(latest, head):
            return _pin_answer(seq, latest)
        _, last_in_chain = _newest_pin(connection, "namespace", namespace)
        prev = last_in_chain["self"] if last_in_chain else GENESIS
        try:
            pin = next_pin(asked.namespace, head, now, latest, prev)
        except WitnessRefusedError as error:
            raise Refusal(409, str(error)) from None
        added = connection.execute(
            "INSERT INTO pins VALUES (NULL, ?, ?, ?)", (namespace, asked.namespace, json.dumps(pin))
        )
    return _pin_answer(added.lastrowid or 0, pin)


def latest_pin(database: Database, grant: Grant, ledger: str) -> Row:
    namespace_of(ledger, grant)
    with database.transaction() as connection:
        seq, pin = _newest_pin(connection, "ledger", ledger)
    if pin is None:
        raise Refusal(404, "no pin of that namespace")
    return _pin_answer(seq, pin)


def pin_history(database: Database, namespace: str, after: int) -> dict[str, Any]:
    """Return a page of a namespace's pins."""
    query = "SELECT seq, pin FROM pins WHERE namespace = ? AND seq > ? ORDER BY seq LIMIT ?"
    with database.transaction() as connection:
        rows = connection.execute(query, (namespace, after, PAGE)).fetchall()
    return {"pins": [json.loads(pin) for _, pin in rows], "next": rows[-1][0] if len(rows) == PAGE else None}


def _newest_pin(connection: sqlite3.Connection, column: str, value: str) -> tuple[int, Row | None]:
    """Return the sequence number and the content of the newest pin that has this value in this column."""
    found = connection.execute(
        f"SELECT seq, pin FROM pins WHERE {column} = ? ORDER BY seq DESC LIMIT 1", (value,)
    )
    seq, pin = found.fetchone() or (0, "null")
    return seq, json.loads(pin)


def _pin_answer(seq: int, pin: Row) -> Row:
    return {"pin": {**pin, "pinned_at": pin["received_at"], "seq": seq}}
