"""These tests read public vectors: those for RFC 6962 from transparency-dev/merkle, and C2SP's notes."""

import json
from base64 import b64decode

import pytest
from helpers import SHARED

from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.notes import BadNote, Checkpoint, Consistency, Inclusion, Key, Note
from arcaeon_instrument._internal.proof.trust import TrustFile

pytestmark = pytest.mark.extended


def vector(name):
    return (SHARED / "data" / "vectors" / name).read_text("utf-8")


def test_roots():
    cases = json.loads(vector("rfc6962/roots.json"))
    leaves = [merkle.leaf_hash(bytes.fromhex(each)) for each in cases["leaf_inputs_hex"]]
    assert [merkle.root_of(leaves[:size]).hex() for size in range(9)] == cases["root_by_size_hex"]


def test_inclusion_and_consistency():
    inclusion = json.loads(vector("rfc6962/inclusion.json"))
    consistency = json.loads(vector("rfc6962/consistency.json"))
    assert len(inclusion) == len(consistency) == 98
    for name, case in [*inclusion.items(), *consistency.items()]:
        proof = [b64decode(each) for each in case["proof"] or ()]
        if "leafIdx" in case:
            leaf, root = b64decode(case["leafHash"]), b64decode(case["root"])
            holds = merkle.check_inclusion(case["leafIdx"], case["treeSize"], leaf, proof, root)
        else:
            roots = b64decode(case["root1"]), b64decode(case["root2"])
            holds = merkle.check_consistency(case["size1"], case["size2"], proof, *roots)
        assert holds != case["wantErr"], name


def test_signed_notes():
    cases = json.loads(vector("c2sp/signed-notes.json"))
    assert len(cases) == 3
    for case in cases:
        key, note = Key.parse(case["vkey"]), Note.parse(case["note"])
        assert key.signature_on(note) and (str(key), str(note)) == (case["vkey"], case["note"])
        with pytest.raises(BadNote):
            key.signature_on(note._replace(text="x" + note.text))


def test_what_litewitness_and_torchwood_accepted():
    leaves = [merkle.leaf_hash(line.encode()) for line in vector("litewitness/entries.txt").splitlines()]

    def subtree(level, index):
        return merkle.root_of(leaves[index << level : index + 1 << level])

    note = Note.parse(vector("litewitness/checkpoint-13.txt"))
    trust = TrustFile.parse(vector("litewitness/policy.txt"))
    assert Checkpoint.in_note(note)[1:] == (13, merkle.root_of(leaves))
    assert trust.is_met_by(trust.cosigners_of(note))
    inclusion = Inclusion(6, merkle.prove_inclusion(6, 13, subtree), note)
    assert str(inclusion) == vector("litewitness/entry-6.tlog-proof")
    signed_by_log = note._replace(signatures=note.signatures[:1])
    request = Consistency(5, merkle.prove_consistency(5, 13, subtree), signed_by_log)
    assert str(request) == vector("litewitness/request-5-to-13.txt")
