"""What someone who holds a store, and perhaps its signing seed, can do to it."""

import json
import shutil
from contextlib import closing

from helpers import checkpoints_of, ledger_of

from arcaeon_instrument._internal.ledger.canonical import chain_body
from arcaeon_instrument._internal.ledger.chain import GENESIS, seal
from arcaeon_instrument._internal.proof.signing import CheckpointSigner
from arcaeon_instrument._internal.store.opening import open_store


def rewrite(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def edited(lines):
    at = next(at for at, line in enumerate(lines) if b'"status": "ok"' in line)
    return [*lines[:at], lines[at].replace(b'"ok"', b'"no"'), *lines[at + 1 :]]


def reminted(lines):
    chain = GENESIS
    for line in lines:
        line, chain = seal(
            chain, chain_body({key: value for key, value in json.loads(line).items() if key != "chain"})
        )
        yield line


def remint(store, name):
    rewrite(ledger_of(store, name), lambda lines: reminted(edited(lines)))


def remint_and_resign(store, name):
    """Edits a row, and then chains and signs the ledger again. That leaves no trace in the store itself."""
    rewrite(
        ledger_of(store, name),
        lambda lines: reminted(line for line in edited(lines) if b'"op": "key"' not in line),
    )
    checkpoints_of(store, name).write_bytes(b"")
    shutil.rmtree(store / "cache", ignore_errors=True)
    opened = open_store(store)
    with closing(opened.writer(name)) as writer:
        CheckpointSigner(opened, writer, may_change_key=True).checkpoint()


def cut_both(store, name):
    """Cuts the ledger and its checkpoints back to the second checkpoint."""
    rewrite(checkpoints_of(store, name), lambda lines: lines[:2])
    length = json.loads(checkpoints_of(store, name).read_bytes().splitlines()[-1])["length"]
    ledger_of(store, name).write_bytes(ledger_of(store, name).read_bytes()[:length])


def drop(store, name):
    ledger_of(store, name).unlink()
    checkpoints_of(store, name).unlink()
    (store / "private" / "namespaces" / name.partition("@")[0]).unlink()
