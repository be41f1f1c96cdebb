"""Signed notes, cosignatures and trust files."""

import pytest
from witnesses import LenientWitness

from arcaeon_instrument._internal.proof.notes import (
    COSIGNER,
    LOG,
    BadNote,
    Checkpoint,
    Note,
    Signature,
    Signer,
)
from arcaeon_instrument._internal.proof.trust import TrustFile

SIGNER = Signer("example.com/log", LOG, bytes(32))
WITNESSES = [Signer(f"example.com/{name}", COSIGNER, name.encode() * 32) for name in "abc"]
LINES = "".join(f"witness {each.key.name[-1]} {each.key}\n" for each in WITNESSES)


def test_a_note_is_signed_only_by_the_key_that_signed_it():
    note = Note.parse(str(SIGNER.sign("two\n\nparagraphs\n")))
    assert note.text == "two\n\nparagraphs\n" and SIGNER.key.signature_on(note)
    assert Signer("example.com/log", LOG, b"x" * 32).key.signature_on(note) is None
    with pytest.raises(BadNote, match="false"):
        SIGNER.key.signature_on(note._replace(text="other\n"))


@pytest.mark.parametrize(
    "spoil",
    [
        str.rstrip,
        lambda note: note.replace("\n\n", "\n"),
        lambda note: "\t" + note,
        lambda note: note.replace("—", "-"),
    ],
)
def test_a_malformed_note_is_refused(spoil):
    with pytest.raises(BadNote):
        Note.parse(spoil(str(SIGNER.sign("text\n"))))


def test_a_quorum_is_as_far_as_enough_of_its_members():
    trust = TrustFile.parse(f"# ours\n{LINES}group two 2 a b c\nquorum two\n")
    assert trust.reached({"a": 9}) == 0
    assert trust.reached({"a": 9, "b": 4}) == 4
    assert trust.reached({"a": 9, "b": 4, "c": 7}) == 7
    note = Note("text\n", (WITNESSES[0].cosign("text\n", 1234),))
    assert trust.cosigners_of(note) == {"a": 1234}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "needs a line `quorum"),
        ("quorum d", "line 4: d is not defined"),
        ("quorum a\nquorum b", "line 5: there is a quorum"),
        ("group g 3 a b", "1 to 2"),
        ("group g any a a", "member twice"),
        ("group a any b", "taken"),
        (f"witness d {WITNESSES[0].key}", "listed twice"),
        (f"log {WITNESSES[0].key}", "not a log's key"),
        (f"log x{SIGNER.key}", "does not match its id"),
        ("logs", "expected"),
    ],
)
def test_a_faulty_trust_file_names_its_line(lines, cause):
    with pytest.raises(ValueError, match=cause):
        TrustFile.parse(LINES + lines)


def test_a_trust_file_saved_on_windows_is_the_same(tmp_path):
    text = f"log {SIGNER.key}\nquorum none\n"
    (tmp_path / "trust").write_text(text, "utf-8-sig", newline="\r\n")
    assert TrustFile.read(tmp_path / "trust") == TrustFile.parse(text)


def test_an_ml_dsa_cosignature_binds_the_witness_the_time_and_the_checkpoint():
    witness = LenientWitness(mldsa=True)
    trust = TrustFile.parse(f"{LINES}witness d {witness.vkey}\nquorum d\n")
    checkpoint = Checkpoint("example.com/log", 7, bytes(32))
    text = str(checkpoint)
    note = Note.parse(f"{text}\n{witness.cosignature(text, 1234)}")
    assert trust.cosigners_of(note) == {"d": 1234}

    (signature,) = note.signatures
    forgeries = [
        note._replace(text=str(checkpoint._replace(origin="example.com/other"))),
        note._replace(text=str(checkpoint._replace(origin="x" * 256))),
        note._replace(text=str(checkpoint._replace(size=8))),
        note._replace(text=str(checkpoint._replace(root=b"x" * 32))),
        note._replace(text=text + "an extension\n"),
        note._replace(text="not a checkpoint\n"),
        Note(text, (signature._replace(value=(1235).to_bytes(8) + signature.value[8:]),)),
        Note(text, (signature._replace(value=signature.value[:-1]),)),
        Note.parse(f"{text}\n{witness.cosignature(text, 0)}"),
    ]
    for forgery in forgeries:
        with pytest.raises(BadNote, match="false"):
            trust.cosigners_of(forgery)
    renamed = trust.witnesses["d"].key._replace(name="other.example")
    with pytest.raises(BadNote, match="false"):
        renamed.signature_on(Note(text, (Signature(renamed.name, renamed.id, signature.value),)))
