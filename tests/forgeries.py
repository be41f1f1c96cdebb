"""Random changes to a store or a pack, by someone who knows the formats and lacks the signing key.

Each change takes the thing to change and a `random.Random`. A change that finds nothing to work on raises
`LookupError`, and the caller then chooses another.
"""

import json
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import tampering
from databases import sql
from days import earlier
from helpers import command

from arcaeon_instrument import Recorder, context, record_tool
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.packs.excerpt import ExcerptRow
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.notes import LOG, Checkpoint, Signer, to_base64
from arcaeon_instrument._internal.store.queries import storable_columns


def fill_store(store, witness):
    """Records two namespaces over three days, with a rotation, decisions, erasures, seals and cosignatures.

    It writes the trust file to `trust`. Customer x has calls in every ledger, and some of them are erased.
    """

    def work(namespace, days_ago):
        with earlier(days_ago), Recorder(namespace, store=store) as recorder, recorder.run("shop"):
            pay = record_tool(lambda note: f"paid {note}", recorder=recorder, name="pay")
            for subject in ("x", "y", "gone", "x"):
                with context(subject=subject):
                    pay(f"{namespace} {days_ago} {subject}")
            with context(subject="x", approver="manager"):
                asked = recorder.call("refund", {"cents": 500}, via="test")
                asked.pause("May I?")
                recorder.decide(asked.paused, "rejected")

    def run(*arguments):
        assert command(*arguments, "--store", store) == 0

    work("billing", 3)
    work("chat", 3)
    run("seal")
    run("rotate", "billing")
    work("billing", 1)
    work("chat", 0)
    run("erase", "--older-than", "2d", "--namespace", "chat", "--reason", "retention")
    run("erase", "--subject", "gone", "--namespace", "billing", "--reason", "asked")
    work("billing", 0)
    logs = command("key", "--store", store, output=True).partition("quorum")[0]
    Path("trust").write_text(f"{logs}witness w {witness.vkey} {witness.url}\nquorum w\n")
    run("pin", "--witness", "trust")


class Folder:
    """Reads and replaces the lines of a folder store's files. A key names one file of its kind."""

    def __init__(self, root):
        self.root = Path(root)

    def keys(self, kind):
        if kind == "content":
            return [(path.parent.name, path.stem) for path in sorted(self.root.glob("private/content/*/*"))]
        names = (LedgerName.parse(path.stem) for path in sorted(self.root.glob("ledgers/*.jsonl")))
        return list(filter(None, names))

    def read(self, kind, key):
        path = self._path(kind, key)
        return path.read_bytes().splitlines() if path.exists() else []

    def write(self, kind, key, lines):
        self._path(kind, key).parent.mkdir(exist_ok=True)
        self._path(kind, key).write_bytes(b"".join(line + b"\n" for line in lines))

    def remove(self, kind, key):
        self._path(kind, key).unlink(missing_ok=True)
        if kind == "entries":
            (self.root / "private" / "namespaces" / key[0]).unlink(missing_ok=True)

    def remove_seals(self):
        for folder in ("days", "ledgers/days", "private/spool"):
            shutil.rmtree(self.root / folder, ignore_errors=True)

    def _path(self, kind, key):
        if kind == "content":
            return self.root / "private" / "content" / key[0] / f"{key[1]}.jsonl"
        suffix = "jsonl" if kind == "entries" else kind
        return self.root / "ledgers" / f"{LedgerName(*key)}.{suffix}"


class Database:
    """Does the same as `Folder` for PostgreSQL, as its administrator, and keeps the other columns in step."""

    def __init__(self, url):
        self.url = url

    def keys(self, kind):
        if kind == "content":
            return sql(self.url, "SELECT DISTINCT namespace, day FROM arcaeon.content ORDER BY 1, 2")
        return [LedgerName(*key) for key in sql(self.url, "SELECT * FROM arcaeon.ledgers ORDER BY 1, 2")]

    def read(self, kind, key):
        return [text for (text,) in sql(self.url, f"SELECT text {_where(kind)} ORDER BY start", *key)]

    def write(self, kind, key, lines):
        self.remove(kind, key)
        if kind == "entries":
            sql(self.url, "INSERT INTO arcaeon.ledgers VALUES (%s, %s)", *key)
        start, records = 0, []
        for number, line in enumerate(lines, 1):
            fields = [number, line, *storable_columns(_parsed(line))] if kind == "entries" else [line]
            records.append([*key, start, *fields])
            start += len(line) + 1
        if records:
            places = ", ".join(f"({', '.join(['%s'] * len(record))})" for record in records)
            values = [value for record in records for value in record]
            sql(self.url, f"INSERT INTO arcaeon.{kind} VALUES {places}", *values)

    def remove(self, kind, key):
        sql(self.url, f"DELETE {_where(kind)}", *key)
        if kind == "entries":
            sql(self.url, f"DELETE {_where('ledgers')}", *key)

    def remove_seals(self):
        sql(self.url, "TRUNCATE arcaeon.shelf_days, arcaeon.shelf_openings, arcaeon.shelf_spool")


def _where(table):
    return (
        f"FROM arcaeon.{table} WHERE namespace = %s AND {'day' if table == 'content' else 'generation'} = %s"
    )


def _parsed(line):
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict):
            return row
    return {}


def _some_file(store, random, kind=None):
    kind = kind or random.choice(("entries", "checkpoints", "content"))
    key = random.choice(store.keys(kind))
    return kind, key, store.read(kind, key)


def _chained(lines):
    """Returns these rows with their chain worked out again."""
    rows = [json.dumps(_parsed(line)) for line in lines]
    return [line.rstrip(b"\n") for line in tampering.reminted(rows)]


def _other_byte(data, random):
    at = random.choice(range(len(data)))
    return data[:at] + (b"b" if data[at : at + 1] == b"a" else b"a") + data[at + 1 :]


def _edit_lines(lines, random):
    at = random.choice(range(len(lines)))
    before, line, after = lines[:at], lines[at], lines[at + 1 :]
    return random.choice(
        [
            before,
            [*before, *after],
            [*before, line, line, *after],
            [*before, *after, line],
            [*before, b"", line, *after],
            [*before, _other_byte(line, random), *after],
            [*before, line.replace(b'"ok"', b'"error"').replace(b"rejected", b"approved"), *after],
        ]
    )


def edit_a_file(store, random):
    kind, key, lines = _some_file(store, random)
    store.write(kind, key, _edit_lines(lines, random))


def edit_and_chain_again(store, random):
    kind, key, lines = _some_file(store, random, "entries")
    store.write(kind, key, _chained(_edit_lines(lines, random)))


def remove_a_file(store, random):
    store.remove(*_some_file(store, random)[:2])


def empty_the_checkpoints(store, random):
    store.write("checkpoints", random.choice(store.keys("entries")), [])


def cut_to_a_checkpoint(store, random):
    _, key, records = _some_file(store, random, "checkpoints")
    kept = records[: random.choice(range(len(records))) + 1]
    size = max(int(json.loads(line)["checkpoint"].split("\n")[1]) for line in kept)
    store.write("checkpoints", key, kept)
    store.write("entries", key, store.read("entries", key)[:size])


def sign_with_another_key(store, random):
    _, key, lines = _some_file(store, random, "entries")
    origin = "arcaeon/{store}/{namespace}/{generation}".format_map(_parsed(lines[0]))
    signer = Signer(origin, LOG, random.randbytes(32))
    root = merkle.root_of([merkle.leaf_hash(line) for line in lines if line])
    note = signer.sign(str(Checkpoint(origin, len(lines), root)))
    record = {"ts": "", "checkpoint": str(note), "vkey": str(signer.key), "length": 0, "tail": ""}
    kept = random.choice([[], store.read("checkpoints", key)])
    store.write("checkpoints", key, [*kept, json.dumps(record).encode()])


def move_a_ledger(store, random):
    namespace, generation = old = random.choice(store.keys("entries"))
    new = random.choice([(namespace, generation + 1), (namespace, 10**9), (f"{namespace} copy", 1), ("z", 1)])
    for kind in ("entries", "checkpoints"):
        store.write(kind, new, store.read(kind, old))
        store.remove(kind, old)


def remove_a_namespace(store, random):
    namespace = random.choice(store.keys("entries"))[0]
    for kind in ("checkpoints", "content", "entries"):
        for key in store.keys(kind):
            if key[0] == namespace:
                store.remove(kind, key)


def remove_the_seals(store, random):
    store.remove_seals()


def _append(store, random, row, key=None):
    """Appends a row to some ledger, with the right chain value or with none."""
    key = key or random.choice(store.keys("entries"))
    lines = [*store.read("entries", key), json.dumps({**row, "ts": "2999-01-01T00:00:00.000000Z"}).encode()]
    store.write("entries", key, lines if random.random() < 0.2 else _chained(lines))


def _blank_an_envelope(store, random):
    """Returns the ledger whose row binds the envelope, and that row's `artefact`."""
    _, key, lines = _some_file(store, random, "entries")
    bound = random.choice([row for row in map(_parsed, lines) if row.get("op") == "tool.start"])["artefact"]
    day = (key[0], bound["source_meta"]["day"])
    envelopes = store.read("content", day)
    digest = bound["digest"][-64:]  # An encrypted line states its envelope's digest.
    is_bound = [digest.encode() in line or sha256(line).hexdigest() == digest for line in envelopes]
    kept = [b" " * len(line) if blank else line for line, blank in zip(envelopes, is_bound, strict=True)]
    store.write("content", day, kept)
    return key, bound


def blank_content(store, random):
    _blank_an_envelope(store, random)


def blank_content_with_an_excuse(store, random):
    key, bound = _blank_an_envelope(store, random)
    excuses = [
        {"op": "erased", "digests": [bound["digest"]]},
        {"op": "erased", "days": [bound["source_meta"]["day"]]},
        {"op": "recovered", "reason": "content_lost", "lost": [bound["digest"]]},
    ]
    own = [each for each in store.keys("entries") if each[0] == key[0]]
    _append(store, random, random.choice(excuses), random.choice(own))


def retire_without_the_key(store, random):
    for kind in ("checkpoints", "entries"):
        store.remove(kind, ("billing", 1))
    _append(store, random, {"op": "retired", "generation": 1}, ("billing", 2))


def append_a_row(store, random):
    call = random.randbytes(16).hex()
    rows = [
        {"op": "tool.start", "call": call, "tool": "made_up"},
        {"op": "sealed", "date": "2020-01-01", "sha256": "0" * 64},
        {"op": "sealed", "call": call},
        {"op": "ledger.close"},
    ]
    _append(store, random, random.choice(rows))


def edit_the_keyring(folder, random):
    path = random.choice(sorted(folder.root.glob("private/keyring/keys/*/*")))
    path.write_bytes(b"".join(line + b"\n" for line in _edit_lines(path.read_bytes().splitlines(), random)))


def edit_a_search_column(database, random):
    column = random.choice(["op", "id", "run", "at", "tool", "status", "subject", "principal"])
    lines = sql(database.url, f"SELECT line FROM arcaeon.entries WHERE {column} IS NOT NULL ORDER BY 1")
    sql(database.url, f"UPDATE arcaeon.entries SET {column} = 'x' WHERE line = %s", *random.choice(lines))


STORE_CHANGES = [
    append_a_row,
    blank_content,
    blank_content_with_an_excuse,
    blank_content_with_an_excuse,
    cut_to_a_checkpoint,
    edit_a_file,
    edit_a_file,
    edit_and_chain_again,
    empty_the_checkpoints,
    move_a_ledger,
    remove_a_file,
    remove_a_namespace,
    remove_the_seals,
    retire_without_the_key,
    sign_with_another_key,
]


class Pack:
    """A pack's excerpt and its other files. `touches_signatures` is set once a signature was changed."""

    def __init__(self, excerpt, files):
        self.excerpt, self.files = excerpt, files
        self.touches_signatures = False

    def whole(self, ledger):
        return self.files[ledger.member].splitlines()

    def prove_again(self, ledger):
        """Makes the proofs fit the ledger's rows. The whole ledger in a complete pack lets anyone do that."""
        leaves = list(map(merkle.leaf_hash, self.whole(ledger)))

        def subtree(level, index):
            return merkle.root_of(leaves[index << level : (index + 1) << level])

        for proof in ledger.proofs:
            path = merkle.prove_many(sorted(proof.leaves(ledger.rows)), proof.head().size, subtree)
            proof.hashes = list(map(to_base64, path))


def _some_row(pack, random, *ops):
    ledger = random.choice(pack.excerpt.ledgers)
    return ledger, random.choice([each for each in ledger.rows if _parsed(each.row).get("op") in ops])


_OF_A_CALL = ("tool.start", "tool.end", "decision")


def withhold_content(pack, random):
    _some_row(pack, random, *_OF_A_CALL)[1].envelope = None


def withhold_the_content_of_a_day(pack, random):
    ledger, chosen = _some_row(pack, random, *_OF_A_CALL)
    for each in ledger.rows:
        if _parsed(each.row).get("ts", "")[:10] == _parsed(chosen.row)["ts"][:10]:
            each.envelope = None


def edit_a_row(pack, random):
    _, row = _some_row(pack, random, *_OF_A_CALL)
    field = random.choice(["row", "envelope"])
    setattr(row, field, _other_byte((getattr(row, field) or "").encode(), random).decode())


def swap_envelopes(pack, random):
    _some_row(pack, random, *_OF_A_CALL)[1].envelope = _some_row(pack, random, *_OF_A_CALL)[1].envelope


def leave_out_rows(pack, random):
    ledger, chosen = _some_row(pack, random, *_OF_A_CALL, "erased", "ledger.open", "run.end")
    call = _parsed(chosen.row).get("call") if random.random() < 0.5 else None
    ledger.rows = [each for each in ledger.rows if each is not chosen and not (call and call in each.row)]
    pack.prove_again(ledger)


def add_a_real_row(pack, random):
    ledger = random.choice(pack.excerpt.ledgers)
    whole = pack.whole(ledger)
    position = random.choice(sorted(set(range(len(whole))) - {each.position for each in ledger.rows}))
    ledger.rows.append(ExcerptRow(position, whole[position].decode(), None))
    ledger.rows.sort(key=lambda each: each.position)
    pack.prove_again(ledger)


def add_a_false_erasure(pack, random):
    ledger, chosen = _some_row(pack, random, *_OF_A_CALL)
    chosen.envelope = None
    row = {"op": "erased", "digests": [_parsed(chosen.row)["artefact"]["digest"]], "ts": "2999"}
    ledger.rows.append(ExcerptRow(ledger.rows[-1].position + 1000, json.dumps(row), None))


def reorder_rows(pack, random):
    ledger = random.choice(pack.excerpt.ledgers)
    ledger.rows = random.choice([ledger.rows[::-1], [*ledger.rows, ledger.rows[-1]]])


def change_the_ledgers(pack, random):
    ledgers = pack.excerpt.ledgers
    chosen = random.choice(ledgers)
    action = random.choice(["leave out", "repeat", "rename", "reverse"])
    if action == "leave out":
        ledgers.remove(chosen)
        del pack.files[chosen.member]
    elif action == "repeat":
        ledgers.append(chosen)
    elif action == "rename":
        data = pack.files.pop(chosen.member)
        chosen.name = random.choice(["other", "billing@3", "billing@1", "billing "])
        pack.files[chosen.member] = data
    else:
        ledgers.reverse()


def change_a_proof(pack, random):
    ledger = random.choice(pack.excerpt.ledgers)
    proof = random.choice(ledger.proofs)
    action = random.choice(["leave out", "skip rows", "shorten"])
    if action == "leave out":
        ledger.proofs.remove(proof)
    elif action == "skip rows":
        proof.first = random.choice(ledger.rows).position
        pack.prove_again(ledger)
    else:
        proof.hashes.pop()


def change_the_signatures(pack, random):
    proof = random.choice(pack.excerpt.ledgers).proofs[0]
    head = proof.head()
    signer = Signer(head.origin, LOG, random.randbytes(32))
    if random.random() < 0.5:
        proof.checkpoint, proof.vkey = str(signer.sign(str(head))), str(signer.key)
    else:
        proof.checkpoint = "".join(proof.checkpoint.splitlines(keepends=True)[:5])
    pack.touches_signatures = True


def change_the_heading(pack, random):
    excerpt = pack.excerpt
    field, value = random.choice(
        [
            ("filters", {**excerpt.filters, "subject": "y"}),
            ("filters", {**excerpt.filters, "status": "ok"}),
            ("filters", {**excerpt.filters, "since": "2999-01-01T00:00:00.000000Z"}),
            ("filters", {**excerpt.filters, "until": "2999-01-01"}),
            ("filters", {}),
            ("opening", None),
            ("opening", "00" * 32),
            ("breaks", ["it was broken"]),
            ("unrecognised", 1),
            ("made", "yesterday"),
        ]
    )
    setattr(excerpt, field, value)


def change_another_file(pack, random):
    name = random.choice(sorted(name for name in pack.files if "/" in name))
    action = random.choice(["remove", "copy", "edit", "append"])
    if action == "remove":
        del pack.files[name]
    elif action == "copy":
        pack.files[name.replace(".json", "-other.json")] = pack.files[name]
    else:
        lines = pack.files[name].splitlines()
        lines = _edit_lines(lines, random) if action == "edit" else _chained([*lines, b'{"op": "gap"}'])
        pack.files[name] = b"".join(line + b"\n" for line in lines)


PACK_CHANGES = [
    add_a_false_erasure,
    add_a_real_row,
    change_a_proof,
    change_another_file,
    change_the_heading,
    change_the_ledgers,
    change_the_signatures,
    edit_a_row,
    leave_out_rows,
    reorder_rows,
    swap_envelopes,
    withhold_content,
    withhold_the_content_of_a_day,
]


def apply_some(changes, target, random):
    """Makes one or two changes, and returns their names."""
    made, wanted = [], random.choice([1, 2])
    while len(made) < wanted:
        change = random.choice(changes)
        # An earlier change may have removed or spoiled what this one needs.
        with suppress(LookupError, ValueError):
            change(target, random)
            made.append(change.__name__)
    return made
