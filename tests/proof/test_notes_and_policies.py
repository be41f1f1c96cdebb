import pytest

from arcaeon_instrument.proof.notes import COSIGNER, LOG, BadNote, Note, Signer
from arcaeon_instrument.proof.trust import Policy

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
    policy = Policy.parse(f"# ours\n{LINES}group two 2 a b c\nquorum two\n")
    assert [policy.reached(sizes) for sizes in ({"a": 9}, {"a": 9, "b": 4}, {"a": 9, "b": 4, "c": 7})] == [
        0,
        4,
        7,
    ]
    note = Note("text\n", (WITNESSES[0].cosign("text\n", 1234),))
    assert policy.cosigners_of(note) == {"a": 1234}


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
def test_a_faulty_policy_names_its_line(lines, cause):
    with pytest.raises(ValueError, match=cause):
        Policy.parse(LINES + lines)


def test_a_policy_saved_on_windows_is_the_same(tmp_path):
    text = f"log {SIGNER.key}\nquorum none\n"
    (tmp_path / "policy").write_text(text, "utf-8-sig", newline="\r\n")
    assert Policy.read(tmp_path / "policy") == Policy.parse(text)
