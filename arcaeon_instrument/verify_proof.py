"""Check a run's proof, an evidence pack or a whole ledger, with nothing but Python's standard library.

    python3 verify_proof.py PROOF.json [DAY.json]
    python3 verify_proof.py PACK.zip
    python3 verify_proof.py LEDGER.jsonl          # and LEDGER.checkpoints, if that is beside it

It reads those files, writes nothing, and uses no network. It checks everything that hashes can show. It does
not check signatures, anchors, the days before a run's, or a pack's report, README and copy of this script.
For those, use `arcaeon-instrument verify` and `verify-proof`.
Exit codes: 0 if every check holds, 1 if one fails, and 3 if some could not be made.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import sys
import zipfile
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta, timezone
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Optional

# Each check is a statement and whether it holds. None means that it could not be checked.
Checks = Iterator[tuple[Optional[bool], str]]

NOT_CHECKED = "signatures, anchors, earlier days, a pack's report and other fixed files, a store's content"
CALL_OPS = ("tool.start", "tool.end", "tool.context", "decision")
PACK_FILES = {"evidence.json", "report.html", "README.md", "verify_proof.py", "days/", "ledgers/"}
PACK_FIELDS = {"format", "made", "filters", "ledgers", "breaks", "unrecognised", "opening", "linked"}
PAGE_FIELDS = {"witnesses", "trust", "page"}  # Only the report uses these.
ORIGIN = re.compile(r"arcaeon/([0-9a-f]{32})/([A-Za-z0-9][A-Za-z0-9._-]{0,63})/([1-9][0-9]{0,8})")
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", re.ASCII)


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def hex_hash(text: str) -> str:
    return sha256(text.encode("utf-8", "surrogatepass")).hex()


def parse(data: bytes) -> Any:
    """Parses JSON. A repeated key is refused, since it could show you another value than this script."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("duplicate key")
        return dict(pairs)

    return json.loads(data.decode("utf-8-sig"), object_pairs_hook=unique)


def tree_head(note: str) -> tuple[int, bytes]:
    """Returns the size and the root hash that a checkpoint gives."""
    _, size, root = note.split("\n")[:3]
    return int(size), base64.b64decode(root, validate=True)


def leaf_of(record: Any) -> str:
    return hex_hash(json.dumps(record, sort_keys=True, separators=(",", ":"), ensure_ascii=False))


def root_of(leaves: dict[int, bytes], size: int, proof: list[str]) -> bytes | None:
    """Returns the root of an RFC 6962 tree of which some leaves are known, by position.

    `proof` has the roots of the subtrees that hold none of those leaves, from left to right.
    """
    positions, hashes = sorted(leaves), [base64.b64decode(each, validate=True) for each in reversed(proof)]

    def subtree(start: int, end: int) -> bytes:
        if bisect_left(positions, start) == bisect_left(positions, end):
            return hashes.pop()
        if end - start == 1:
            return sha256(b"\0" + leaves[start])
        middle = start + (1 << ((end - start - 1).bit_length() - 1))
        return sha256(b"\1" + subtree(start, middle) + subtree(middle, end))

    if not all(0 <= position < size for position in positions) or any(len(each) != 32 for each in hashes):
        return None
    root = subtree(0, size)
    return None if hashes else root


def check_run(proof: Any, day: Any) -> Checks:
    record, leaf, ended = proof["record"], proof["leaf_hash"], None
    if record is None:
        yield None, "the record, which has been purged"
    else:
        leaf = leaf_of(record)
        ended = datetime.fromtimestamp(record["ended"], timezone.utc).date().isoformat()
        yield leaf == proof["leaf_hash"], f"leaf hash matches the record (computed {leaf})"
        yield record["run_id"] == proof["run_id"], "the record is of this run"
        may_be_late = proof["sealed"] and proof.get("inclusion") and ended < proof["date"]
        yield (
            bool(may_be_late) or ended == proof["date"],
            f"the run ended on {ended}; its day is {proof['date']}",
        )
    yield leaf == proof["stored_leaf_hash"], "leaf hash is the one stored when the run ended"
    if proof["sealed"]:
        node = leaf
        for sibling, side in proof["merkle_path"]:
            node = hex_hash({"left": sibling + node, "right": node + sibling}[side])
        yield node == proof["root"], f"merkle path leads to the root (computed {node})"
        yield (
            hex_hash("{prev}:{date}:{root}".format(**proof)) == proof["chain_hash"],
            "chain hash of the proof",
        )
    if proof.get("inclusion"):
        yield from check_inclusion(proof["inclusion"], proof["run_id"], leaf)
    if day is None:
        yield None, "the day file, which was not given"
    else:
        yield from check_day(day, proof, leaf, ended)


def check_day(day: Any, proof: Any, leaf: str, ended: str | None) -> Checks:
    listed = [each for each in day["leaves"] if (each["run_id"], each["leaf"]) == (proof["run_id"], leaf)]
    yield bool(listed), "day file lists this run with this leaf"
    if listed and ended:
        yield (
            (ended < day["date"] if listed[0].get("late") else ended == day["date"]),
            "day file is of its day",
        )
    if proof["sealed"]:
        yield (
            all(day[key] == proof[key] for key in ("date", "root", "prev", "chain_hash")),
            "day file is the proof's",
        )
    yield from check_day_file(day)


def check_day_file(day: Any) -> Checks:
    ids, level = [each["run_id"] for each in day["leaves"]], [each["leaf"] for each in day["leaves"]]
    yield (
        day["n_runs"] == len(level) == len(set(level)) and ids == sorted(set(ids)),
        "day file has each run once",
    )
    while len(level) > 1:
        if len(level) % 2:
            level.append(level[-1])
        level = [hex_hash(level[at] + level[at + 1]) for at in range(0, len(level), 2)]
    yield (level or [hex_hash("")]) == [day["root"]], "day file root recomputed from its leaves"
    yield hex_hash("{prev}:{date}:{root}".format(**day)) == day["chain_hash"], "chain hash of the day"


def check_inclusion(inclusion: Any, run_id: str, leaf: str) -> Checks:
    """Checks that the run's end row is in a checkpoint, by the steps of RFC 9162, section 2.1.3.2."""
    row = parse(inclusion["row"].encode())
    is_this_run = row["op"] == "run.end" and row["run"] == row["record"]["run_id"] == run_id
    yield is_this_run and row["leaf"] == leaf_of(row["record"]) == leaf, "the row holds this record"
    if inclusion.get("envelope") is not None:
        yield binds(row, inclusion["envelope"]), "the content is what the row binds"
    path, _, note = inclusion["proof"].partition("\n\n")
    _, position, *siblings = path.split("\n")
    size, root = tree_head(note)
    index, last, node = int(position.split()[1]), size - 1, sha256(b"\0" + inclusion["row"].encode())
    fits = 0 <= index <= last
    for sibling in map(base64.b64decode, siblings):
        fits = fits and last > 0
        if index % 2 or index == last:
            node = sha256(b"\1" + sibling + node)
            while index and not index % 2:
                index, last = index // 2, last // 2
        else:
            node = sha256(b"\1" + node + sibling)
        index, last = index // 2, last // 2
    yield fits and last == 0 and node == root, f"the row is in a checkpoint of {size} rows"


def binds(row: Any, envelope: str) -> bool:
    return bool(row["artefact"]["digest"] == "sha256:raw-bytes:v1:" + hex_hash(envelope))


def check_ledger(path: Path) -> Checks:
    """Checks a ledger file. A torn line, a declared break and a row from before the chain all fail."""
    notes = []
    if path.with_suffix(".checkpoints").exists():
        lines = path.with_suffix(".checkpoints").read_bytes().split(b"\n")[:-1]
        notes = [parse(line)["checkpoint"] for line in lines if line.strip()]
    with path.open("rb") as file:
        yield from check_rows(file, notes)


def check_rows(lines: Iterable[bytes], notes: list[str]) -> Checks:
    """Checks the hash chain of a whole ledger, and compares its rows with each of these checkpoints."""
    roots: dict[int, set[bytes]] = {}
    for size, root in map(tree_head, notes):
        roots.setdefault(size, set()).add(root)
    chain, rows, signed = "genesis", 0, len(roots)
    origin, has_ended = None, False
    peaks: list[bytes] = []  # These are the roots of the RFC 6962 tree's complete subtrees.
    for number, line in enumerate(lines, 1):
        line = line.removesuffix(b"\n").removesuffix(b"\r")
        if number == 1:
            line = line.removeprefix(b"\xef\xbb\xbf")
        if not line.strip():
            continue
        try:
            row = parse(line)
            claimed = row.pop("chain")
            chain = hex_hash(chain + json.dumps(row, sort_keys=True, ensure_ascii=False))[:32]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            claimed = None
        if claimed != chain or has_ended:
            yield False, f"the chain holds at line {number}, and the ledger has not ended before it"
            return
        if number == 1 and row.get("op") == "ledger.open":
            origin = "arcaeon/{store}/{namespace}/{generation}".format(**row)
        if origin and row.get("op") == "run.end" and row["leaf"] != leaf_of(row["record"]):
            yield False, f"the run's record at line {number} matches its leaf"
        has_ended = bool(origin) and row.get("op") == "ledger.close"
        rows += 1
        peaks.append(sha256(b"\0" + line))
        # Each zero at the end of the count, written in binary, stands for two subtrees that now join.
        for _ in range((rows & -rows).bit_length() - 1):
            peaks[-2:] = [sha256(b"\1" + peaks[-2] + peaks[-1])]
        if rows in roots:
            root = peaks[-1]
            for peak in reversed(peaks[:-1]):
                root = sha256(b"\1" + peak + root)
            if roots[rows] == {root}:
                del roots[rows]
    yield (True if rows else None), f"the chain holds over {rows} rows"
    if signed:
        yield not roots, f"the rows match {signed - len(roots)} of {signed} checkpoints"
        yield all(note.startswith(f"{origin}\n") for note in notes), "the checkpoints are this ledger's"


def ledger_named(name: str) -> tuple[str, int]:
    """Returns the namespace and the generation in a name such as `billing` or `billing@2`."""
    found = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9._-]{0,63})(?:@([2-9]|[1-9][0-9]{1,8}))?", name)
    if found is None:
        raise ValueError(f"{name} is not the name of a ledger")
    return found[1], int(found[2] or 1)


def check_pack(pack: zipfile.ZipFile) -> Checks:
    evidence = parse(pack.read("evidence.json"))
    ledgers = dict(sorted({ledger_named(each["name"]): each for each in evidence["ledgers"]}.items()))
    # 1. The pack holds nothing that this script would pass over, and its store was sound.
    is_known = evidence["format"] == "arcaeon-pack/1" and not evidence.keys() - PACK_FIELDS - PAGE_FIELDS
    yield is_known and len(ledgers) == len(evidence["ledgers"]), "the evidence has only what a pack's has"
    yield from check_files(pack, evidence)
    for broken in evidence["breaks"]:
        yield False, f"the store was sound: {broken}"
    if evidence.get("unrecognised"):
        yield None, "the things in the store that belong to no ledger"
    # 2. Each row is under a checkpoint of its own ledger.
    stores: set[str] = set()
    for name, ledger in ledgers.items():
        yield from check_proofs(pack, name, ledger, stores)
    if len(stores) > 1:
        yield None, "whether the ledgers belong together, since they are of several stores"
    # 3. Each envelope is the one that its row binds, and each absent one was erased.
    rows = {
        (*name, position): (parse(text.encode()), envelope)
        for name, ledger in ledgers.items()
        for position, text, envelope in ledger["rows"]
    }
    yield any(row["op"] in CALL_OPS for row, _ in rows.values()) or None, "the pack has calls"
    yield from check_content(rows, as_list(evidence["filters"].get("subject")))
    yield from check_links(rows, evidence.get("linked", []))
    # 4. If the ledgers came whole, no call of the subject was left out.
    if evidence["opening"]:
        yield from check_complete(pack, evidence, ledgers, rows)


def check_files(pack: zipfile.ZipFile, evidence: Any) -> Checks:
    expected = set(PACK_FILES)
    for ledger in evidence["ledgers"]:
        if evidence["opening"]:
            expected.add(f"ledgers/{ledger['name']}.jsonl")
        for day in (proof["seal"]["date"] for proof in ledger["proofs"] if proof.get("seal")):
            expected.update(f"days/{day}.{kind}" for kind in ("json", "ots", "tsr"))
    names = pack.namelist()
    yield (
        len(set(names)) == len(names) and expected.issuperset(names),
        "the pack has only its own files, each once",
    )


def check_proofs(pack: zipfile.ZipFile, name: tuple[str, int], ledger: Any, stores: set[str]) -> Checks:
    label, positions = ledger["name"], [position for position, _, _ in ledger["rows"]]
    is_in_order = bool(positions) and positions == sorted(set(positions)) and positions[0] >= 0
    yield (
        is_in_order and all(type(each) is int for each in positions),
        f"{label}: its rows are in order, each once",
    )
    signed: set[int] = set()
    for proof in ledger["proofs"]:
        size, root = tree_head(proof["checkpoint"])
        leaves = {at: row.encode() for at, row, _ in ledger["rows"] if proof.get("first", 0) <= at < size}
        origin = ORIGIN.fullmatch(proof["checkpoint"].partition("\n")[0])
        is_own = origin is not None and (origin[2], int(origin[3])) == name
        yield (
            is_own and root_of(leaves, size, proof["hashes"]) == root,
            f"{label}: {len(leaves)} rows are among {size}",
        )
        if origin:
            stores.add(origin[1])
        if proof.get("seal"):
            yield from check_seal(pack, proof["seal"], proof["checkpoint"])
        else:
            signed.update(leaves)
    yield len(signed) == len(positions) or None, f"{label}: every row is under a checkpoint"


def check_seal(pack: zipfile.ZipFile, seal: Any, checkpoint: str) -> Checks:
    data = pack.read(f"days/{seal['date']}.json")
    day = parse(data)
    root = root_of({seal["position"]: f"{seal['salt']}\n{checkpoint}".encode()}, seal["size"], seal["path"])
    is_in_day = root is not None and (day["date"], day["ledgers_root"]) == (seal["date"], root.hex())
    yield is_in_day, f"the day file of {seal['date']} holds that seal"
    yield from check_day_file(day)
    following = f"days/{date.fromisoformat(seal['date']) + timedelta(days=1)}.json"
    if following in pack.namelist():
        after = parse(pack.read(following))
        follows = (after["prev"], after["prev_file"]) == (day["chain_hash"], sha256(data).hex())
        yield follows, f"the day after {seal['date']} follows it"


def as_list(value: Any) -> list[Any]:
    """Returns no value, one value or a list of values as a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def subjects_of(record: Any) -> set[str]:
    """Returns the subjects that a row or an envelope names."""
    return {*as_list(record.get("subject")), *as_list(record.get("subjects"))}


def check_content(rows: dict[Any, Any], subjects: list[str]) -> Checks:
    """`rows` maps a namespace, a generation and a position to a row and its envelope, in that order."""
    erased_at = {}
    for place, (row, _) in rows.items():
        if row["op"] == "erased":
            # A day can be erased only once it is over.
            days = [day for day in row.get("days", []) if day < row["ts"][:10]]
            erased_at.update({(place[0], key): place for key in row.get("digests", []) + days})
    pseudonyms = {each for row, _ in rows.values() for each in subjects_of(row)}
    patterns = [re.sub(r"[?[]", r"[\g<0>]", each) for each in subjects]  # Only `*` is a wildcard.
    for place, (row, envelope) in rows.items():
        where = "{}, generation {}: the content of row {}".format(*place[:2], place[2] + 1)
        if envelope is not None and not binds(row, envelope):
            yield False, f"{where} is the original"
        elif envelope is not None and subjects:
            named = subjects_of(parse(envelope.encode()))
            is_named = any(fnmatchcase(each, pattern) for each in named for pattern in patterns)
            if named and not (is_named or named & pseudonyms):
                yield False, f"{where} concerns {' or '.join(subjects)}"
        elif envelope is None and row["op"] in CALL_OPS and "artefact" in row:
            # Only a later row of the same namespace can excuse absent content.
            keys = (row["artefact"]["digest"], row["artefact"]["source_meta"]["day"])
            if not any(erased_at.get((place[0], key), place) > place for key in keys):
                yield None, f"{where}, which is absent and not erased"


def check_links(rows: dict[Any, Any], linked: list[str]) -> Checks:
    """A resumed call reads falsely without its pause. `linked` has the calls that are here only for that."""
    starts = [(place[0], row) for place, (row, _) in rows.items() if row["op"] == "tool.start"]
    here = {f"{namespace} {row['call']}" for namespace, row in starts}
    pauses = {f"{namespace} {row['resumes']}" for namespace, row in starts if row.get("resumes")}
    sources = {f"{namespace} {row['values_from']}" for namespace, row in starts if row.get("values_from")}
    if not set(linked) <= pauses | sources:
        yield False, "only calls that others resume are kept off the report's list"
    if pauses - here:
        yield None, "the pauses that its calls resume, which are not in the pack"


class Call(NamedTuple):
    """What the rows of a whole ledger say about one call."""

    began: str
    links: set[str]  # These are the ids of the call, and of its run, its parent and its pause.
    subjects: set[str]
    places: list[Any]


def check_complete(
    pack: zipfile.ZipFile, evidence: Any, ledgers: dict[Any, Any], given: dict[Any, Any]
) -> Checks:
    filters, opening = evidence["filters"], bytes.fromhex(evidence["opening"])
    subjects, since, until = as_list(filters["subject"]), filters.get("since", ""), filters.get("until", "~")
    has_openings = bool(subjects) and len(opening) == 32 * len(subjects)
    is_provable = has_openings and not filters.keys() - {"subject", "namespace", "since", "until"}
    # Times are compared as text, which gives the right order for this one spelling only.
    has_times = all(TIME.fullmatch(filters[end]) for end in ("since", "until") if end in filters)
    yield is_provable and has_times, "the pack's filters are those of a complete pack"
    pseudonyms = {
        sha256(opening[32 * at : 32 * at + 32] + each.encode()).hex() for at, each in enumerate(subjects)
    }
    whom = " or ".join(subjects)

    linked = {tuple(each.split(" ")) for each in evidence.get("linked", [])}
    # This has the subjects' calls, the calls with no subject, and the calls that have not ended yet.
    calls: dict[tuple[str, str], Call] = {}
    # A `tool.context` row can give a subject to a call that has ended, so those rows are read first.
    named_later: dict[tuple[str, str], set[str]] = {}
    for name, ledger in ledgers.items():
        lines = (line for line in pack.open(f"ledgers/{ledger['name']}.jsonl") if b"tool.context" in line)
        for row in filter(lambda row: row["op"] == "tool.context", map(parse, lines)):
            named_later.setdefault((name[0], row["call"]), set()).update(subjects_of(row))
    for name, ledger in ledgers.items():
        yield from check_whole_ledger(pack, name, ledgers)
        for position, row in enumerate(map(parse, pack.open(f"ledgers/{ledger['name']}.jsonl"))):
            place, key = (*name, position), (name[0], row.get("call"))
            if row["op"] in CALL_OPS and (key in calls or row["op"] in ("tool.start", "tool.end")):
                links = {row[link] for link in ("call", "run", "parent", "resumes") if row.get(link)}
                call = calls.pop(key, None) or Call(row.get("at", row["ts"]), links, set(), [])
                call.places.append(place)
                if row["op"] != "decision":
                    call.subjects.update(subjects_of(row), named_later.get(key, ()))
                if (
                    call.subjects & pseudonyms
                    or not call.subjects
                    or row["op"] == "tool.start"
                    or key in linked
                ):
                    calls[key] = call
            elif row["op"] == "gap" and (row["since"] or "") < until and (row["until"] or "~") >= since:
                yield place in given, f"the gap at row {position + 1} of {ledger['name']} is shown"
    own = [call for call in calls.values() if call.subjects & pseudonyms]
    in_time = [call for call in own if since <= call.began < until]
    pauses = [calls[key] for key in linked]
    owed = {place for call in in_time + pauses for place in call.places}
    if len(owed) < sum(len(call.places) for call in in_time + pauses):
        yield False, "the report lists every call of that time"
    shown = {place for place, (row, _) in given.items() if row["op"] in CALL_OPS}
    names = ", ".join(ledger["name"] for ledger in ledgers.values())
    yield (
        (owed == shown if own else None),
        f"exactly the {len(in_time)} calls of {whom} in {names} are here ({filters})",
    )
    if own and pseudonyms.difference(*(call.subjects for call in own)):
        yield None, "whether each of the subjects has calls, since no row has the pseudonym of one of them"
    ties = {link for call in own for link in call.links}
    for (_, call_id), call in calls.items():
        if not call.subjects and since <= call.began < until and call.links & ties:
            yield (
                None,
                f"whether the call {call_id}, which has no subject, concerns {whom} as its neighbours do",
            )


def check_whole_ledger(pack: zipfile.ZipFile, name: tuple[str, int], ledgers: dict[Any, Any]) -> Checks:
    (namespace, generation), ledger = name, ledgers[name]
    member, successor = f"ledgers/{ledger['name']}.jsonl", ledgers.get((namespace, generation + 1))
    notes = [proof["checkpoint"] for proof in ledger["proofs"]]
    if successor:
        # The first row of the next generation holds this one's last checkpoint.
        notes += filter(None, [parse(pack.open(f"ledgers/{successor['name']}.jsonl").readline())["previous"]])
    yield from check_rows(pack.open(member), notes)
    lines, last = deque(enumerate(pack.open(member), 1), maxlen=1)[0]
    signed = max(tree_head(proof["checkpoint"])[0] for proof in ledger["proofs"] if not proof.get("seal"))
    yield lines == signed, f"{ledger['name']} ends at its checkpoint"
    if generation > 1 and (namespace, generation - 1) not in ledgers:
        yield None, f"the generation before {ledger['name']}, which is not in the pack"
    if parse(last)["op"] == "ledger.close" and not successor:
        yield None, f"the generation after {ledger['name']}, which is not in the pack"


def main(arguments: list[str]) -> int:
    if not 1 <= len(arguments) <= 2 or arguments[0].startswith("-"):
        print(__doc__)
        return 1
    first, *rest = map(Path, arguments)
    try:
        if first.suffix == ".jsonl" and not rest:
            checks = list(check_ledger(first))
        elif zipfile.is_zipfile(first) and not rest:
            checks = list(check_pack(zipfile.ZipFile(first)))
        else:
            checks = list(check_run(parse(first.read_bytes()), parse(rest[0].read_bytes()) if rest else None))
    except Exception as error:
        checks = [(False, f"the files can be read as a proof, a pack or a ledger: {error!r}")]
    for holds, what in dict.fromkeys(checks):
        print({True: "PASS", False: "FAIL", None: "NOT CHECKED"}[holds], ascii(what)[1:-1])
    print(f"Never checked here: {NOT_CHECKED}, and whether a ledger was cut together with its checkpoints.")
    results = {holds for holds, _ in checks}
    return 1 if False in results else 3 if None in results else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
