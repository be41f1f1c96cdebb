"""Our encoding and verdicts agree with those of the `arcaeon` package, in both directions."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest
from arcaeon.record import ledger as theirs
from arcaeon.record.ledger import artefact as their_artefacts
from hypothesis import given
from hypothesis import strategies as st

import arcaeon_instrument as ours

texts = st.text(max_size=8) | st.sampled_from(["\u2028", "\x85", "\x7f", '":{', "\\u003a", "chain"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
records = st.dictionaries(texts.filter(lambda key: key != "chain"), values, max_size=4)
histories = st.lists(records.map(lambda record: {**record, "ts": "t"}), min_size=1, max_size=5)


def written(package, folder, history):
    path = Path(folder) / f"{package.__name__}.jsonl"
    return path, [package.Ledger(path).append(record) for record in history]


@given(histories)
def test_each_verifies_what_the_other_writes_and_the_chains_are_equal(history):
    with tempfile.TemporaryDirectory() as folder:
        our_file, our_chains = written(ours, folder, history)
        their_file, their_chains = written(theirs, folder, history)
        assert our_chains == their_chains
        assert theirs.verify_file(our_file).ok is True
        assert ours.verify_file(their_file).ok is True
        assert list(ours.Ledger(their_file)) == list(theirs.Ledger(our_file))


def edited(line):
    return json.dumps({**json.loads(line), "ts": "later"}).encode()


DAMAGE = {
    "edit": lambda lines, at: [*lines[:at], edited(lines[at]), *lines[at + 1 :]],
    "delete": lambda lines, at: lines[:at] + lines[at + 1 :],
    "repeat": lambda lines, at: [*lines[: at + 1], *lines[at:]],
    "reverse": lambda lines, at: lines[:at] + lines[at:][::-1],
    "unchained": lambda lines, at: [*lines[:at], b'{"a": 1}', *lines[at:]],
    "garbage": lambda lines, at: [*lines[:at], b"{oops", *lines[at:]],
    "array": lambda lines, at: [*lines[:at], b"[1]", *lines[at:]],
    "blank": lambda lines, at: [*lines[:at], b"  ", *lines[at:]],
    "crlf": lambda lines, at: [line + b"\r" for line in lines],
    "respelled": lambda lines, at: [
        json.dumps(json.loads(line), separators=(",", ":")).encode() for line in lines
    ],
}


@pytest.mark.parametrize("writer", [ours, theirs])
@given(histories, st.sampled_from(sorted(DAMAGE)), st.integers(0, 4), st.booleans())
def test_verdicts_on_damage_agree(writer, history, damage, at, strict):
    with tempfile.TemporaryDirectory() as folder:
        path, _ = written(writer, folder, history)
        lines = path.read_bytes().split(b"\n")[:-1]
        path.write_bytes(b"".join(line + b"\n" for line in DAMAGE[damage](lines, at % len(lines))))
        assert asdict(ours.verify_file(path, strict=strict)) == asdict(
            theirs.verify_file(path, strict=strict)
        )


@pytest.mark.parametrize("declarer", [ours, theirs])
def test_each_honours_the_others_declaration(tmp_path, declarer):
    path, _ = written(declarer, tmp_path, [{"n": n} for n in range(3)])
    path.write_bytes(path.read_bytes().replace(b'"n": 1', b'"n": 7'))
    declarer.declare_break(path, 2, "edited by hand")
    assert ours.verify_file(path).verified_scope == "bounded_declared_break"
    assert asdict(ours.verify_file(path)) == asdict(theirs.verify_file(path))


@given(values)
def test_digests_and_authority_agree(value):
    assert ours.digest_json(value) == their_artefacts.digest_json(value)
    block = {"capability_version": "v3", "tool_schema": {"schema": value}}
    assert ours.authority("agent://a", **block) == theirs.authority("agent://a", **block)


@pytest.mark.parametrize("canon", ["auto", "raw-bytes", "json-c14n"])
@pytest.mark.parametrize("source", [b"\x00\xff", "plain text", {"b": 1, "a": [2.5]}, Path("source.txt")])
def test_artefacts_agree(source, canon):
    Path("source.txt").write_text("hello")
    if canon == "raw-bytes" and isinstance(source, dict):
        canon = "auto"
    mine = ours.bind_artefact(source, canon=canon)
    other = their_artefacts.bind_artefact(source, canon=canon)
    assert (mine["digest"], mine["subject"]) == (other["digest"], other["subject"])
    assert mine["source_meta"].keys() == other["source_meta"].keys()
    assert their_artefacts.verify_artefact(mine)["digest_ok"] and ours.verify_artefact(other)["digest_ok"]
