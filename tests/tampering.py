"""What someone who holds a store, and perhaps its signing seed, can do to it."""

import json
import shutil
from contextlib import closing

from helpers import checkpoints_of, command, ledger_of, record

from arcaeon_instrument import declare_break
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


def lines(change):
    return lambda store, name, where: rewrite(ledger_of(store, name), change)


def remint_and_pin_again(store, name, where):
    remint_and_resign(store, name)
    record(store, 5, name)
    assert command("pin", "--witness", where) == 1


def drop_a_generation(newest):
    def tamper(store, name, where):
        command("rotate")
        record(store, 1, name)
        assert command("pin", "--witness", where) == 0
        drop(store, f"{name}@2" if newest else name)

    return tamper


def remake(store, name, where):
    shutil.rmtree(store)
    record(store, 20, name)
    command("pin", "--witness", where)


def edit_and_declare(store, name, where):
    rewrite(ledger_of(store, name), edited)
    declare_break(ledger_of(store, name), 3, "an accident")


MATRIX = {
    "edit": lines(edited),
    "delete": lines(lambda rows: rows[:2] + rows[3:]),
    "swap": lines(lambda rows: [rows[0], rows[2], rows[1], *rows[3:]]),
    "insert": lines(lambda rows: [*rows[:3], rows[2], *rows[3:]]),
    "prepend": lines(lambda rows: [b'{"op": "older"}\n', *rows]),
    "truncate": lines(lambda rows: rows[:-1]),
    "empty": lines(lambda rows: []),
    "re-mint": lambda store, name, where: remint(store, name),
    "re-mint and re-sign": lambda store, name, where: remint_and_resign(store, name),
    "re-mint and pin again": remint_and_pin_again,
    "cut ledger and checkpoints": lambda store, name, where: cut_both(store, name),
    "drop the oldest generation": drop_a_generation(newest=False),
    "drop the newest generation": drop_a_generation(newest=True),
    "remake the store": remake,
    "edit and declare": edit_and_declare,
}


def require_a_break(store, namespace, tamper, where):
    """Tampers in one way, and requires that the witness shows it, however much is added later."""
    for _ in range(2):
        record(store, 2, namespace)
        assert command("pin", "--witness", where) == 0
    assert command("verify", "--witness", where, "--require", "witnessed,complete") == 0
    MATRIX[tamper](store, namespace, where)
    assert command("verify", "--witness", where) == 1
    record(store, 9, namespace)
    command("pin", "--witness", where)
    assert command("verify", "--witness", where) == 1
