"""The witness's side of c2sp.org/tlog-witness, and what it remembers of each log."""

import time
from hashlib import sha256
from typing import Any

from arcaeon_instrument.proof.checkpoints import Checkpoint, Consistency, Origin
from arcaeon_instrument.proof.notes import LOG, BadNote, Key, Note, Signature, to_base64
from arcaeon_instrument.proof.tree import EMPTY_ROOT, check_consistency
from arcaeon_instrument.servers.refusal import Refusal
from arcaeon_instrument.servers.witness.access import Grant
from arcaeon_instrument.servers.witness.database import Database

PAGE = 5000


def enrol(database: Database, grant: Grant, key: Key) -> None:
    """An origin's first key is its key for good. Any other log's namespace is its whole origin."""
    if key.kind != LOG:
        raise Refusal(400, "that is not a log's key")
    origin = Origin.parse(key.name)
    namespace = origin.ledger.namespace if origin else key.name
    grant.require(namespace, to_write=True)
    log = (
        key.name,
        namespace,
        origin and origin.store,
        str(key),
        sha256(key.name.encode()).hexdigest(),
        EMPTY_ROOT,
    )
    with database.transaction(writes=True) as connection:
        connection.execute("INSERT OR IGNORE INTO logs VALUES (?, ?, ?, ?, ?, 0, ?, NULL)", log)
        (enrolled,) = connection.execute("SELECT vkey FROM logs WHERE origin = ?", (key.name,)).fetchone()
        if enrolled != str(key):
            raise Refusal(409, "that origin is enrolled with another key")


def add_checkpoint(database: Database, request: Consistency) -> Signature:
    old, proof, note = request
    origin, size, root = Checkpoint.in_note(note)
    with database.transaction(writes=True) as connection:
        found = connection.execute("SELECT namespace, vkey, size, root FROM logs WHERE origin = ?", (origin,))
        if (log := found.fetchone()) is None:
            raise Refusal(404, "unknown origin")
        namespace, vkey, held_size, held_root = log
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
        cosigned = str(Note(note.text, (signature, cosignature)))
        connection.execute(
            "UPDATE logs SET size = ?, root = ?, note = ? WHERE origin = ?", (size, root, cosigned, origin)
        )
        connection.execute(
            "INSERT INTO sightings VALUES (NULL, ?, ?, ?, ?, ?)", (namespace, origin, size, root, now)
        )
    return cosignature


def newest_note(database: Database, origin_hash: str) -> str:
    with database.transaction() as connection:
        found = connection.execute("SELECT note FROM logs WHERE origin_hash = ?", (origin_hash,)).fetchone()
    if not (found and found[0]):
        raise Refusal(404, "no checkpoint of that origin")
    return str(found[0])


def sightings(database: Database, namespace: str, after: int) -> dict[str, Any]:
    """Every cosigning in a namespace, under whatever store id."""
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
