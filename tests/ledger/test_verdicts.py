"""The verdict on a chain, for each kind of damage."""

import shutil

import pytest
from helpers import DATA

from arcaeon_instrument import Ledger, UnverifiedLedgerError, declare_break, verify_file
from arcaeon_instrument._internal.ledger.chain import GENESIS, seal


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "log.jsonl")
    for number in range(3):
        ledger.append({"n": number})
    return ledger


def add(ledger, data):
    with ledger.path.open("ab") as file:
        file.write(data)


@pytest.mark.parametrize(
    ("name", "ok", "first_break"),
    [
        ("bom", True, None),
        ("nan", True, None),
        ("utf16", False, "line 1: not UTF-8"),
        ("invalid_utf8", False, "line 1: not UTF-8"),
        ("dup_key", False, "duplicate key"),
        ("disk_full", False, "line 4: unparseable"),
        ("torn_declared", None, None),
        ("edit_declare", None, None),
    ],
)
def test_known_faults(name, ok, first_break):
    result = verify_file(DATA / "ledger-faults" / f"{name}.jsonl")
    assert result.ok is ok and bool(result) is (ok is True)
    assert first_break in result.first_break if first_break else result.first_break is None


def test_a_partial_row_in_mid_file_is_one_break():
    assert verify_file(DATA / "ledger-faults" / "disk_full.jsonl").breaks == 1


def test_missing_and_empty_files_are_never_verified(tmp_path):
    assert verify_file(tmp_path / "none").first_break.startswith("unreadable: ")
    assert verify_file(tmp_path).ok is False
    (tmp_path / "empty").touch()
    assert (verify_file(tmp_path / "empty").ok, verify_file(tmp_path / "empty").verified_scope) == (
        None,
        "empty",
    )


@pytest.mark.parametrize(
    "slipped_in", [b'"n": 9, ', b'"\\u006e": 9, ', b'"chain": "x", ', b'"n": "\\u003a", ']
)
def test_a_repeated_key_is_a_break_however_it_is_spelled(ledger, slipped_in):
    ledger.path.write_bytes(ledger.path.read_bytes().replace(b'{"n": 1', b"{" + slipped_in + b'"n": 1'))
    assert ledger.verify().first_break.startswith("line 2: duplicate key")


@pytest.mark.parametrize("line", [b"[" * 100_000, b'{"a":' * 300 + b"1" + b"}" * 300, b'{"a": 1, "a": 2, "b'])
def test_hostile_lines_get_a_verdict(ledger, line):
    add(ledger, line + b"\n")
    assert ledger.verify().first_break.startswith("line 4: ")


def test_a_torn_tail_bounds_the_verdict_and_is_a_break_in_strict_mode(ledger):
    add(ledger, b'{"n": 3, "t')
    assert (ledger.verify().ok, ledger.verify().verified_scope) == (None, "bounded_torn_tail")
    assert ledger.verify(strict=True).first_break == "line 4: unparseable"


def test_rows_from_before_the_chain_bound_the_verdict(tmp_path):
    (tmp_path / "old.jsonl").write_text('{"legacy": 1}\n')
    ledger = Ledger(tmp_path / "old.jsonl")
    ledger.append({"n": 1})
    assert (ledger.verify().verified_scope, ledger.verify().prechain) == ("bounded_prechain_skipped", 1)
    assert ledger.verify(strict=True).ok is False


def test_a_pin_names_the_head_and_refuses_a_broken_ledger(ledger):
    chain = ledger.append({"n": 3})
    assert ledger.head().as_pin().startswith(f"arcaeon-ledger head chain={chain} rows=4 as_of=")
    ledger.path.write_bytes(ledger.path.read_bytes().replace(b'"n": 1', b'"n": 8'))
    with pytest.raises(UnverifiedLedgerError, match="line 2"):
        ledger.head().as_pin()


@pytest.mark.parametrize("damage", [b'{"by": "hand"}\n', b"not json\n", b"\xff\xfe\xfd\n"])
def test_a_declared_line_bounds_the_verdict_until_it_changes(ledger, damage):
    add(ledger, damage)
    ledger.append({"n": 3})
    assert (ledger.verify().first_break[:7], ledger.verify().breaks) == ("line 4:", 1)
    declare_break(ledger.path, 4, "a colleague's test")
    assert (ledger.verify().ok, ledger.verify().declared_breaks) == (None, 1)
    assert ledger.verify(strict=True).ok is False
    ledger.path.write_bytes(ledger.path.read_bytes().replace(damage, b'{"other": 1}\n'))
    assert ledger.verify().ok is False


@pytest.mark.parametrize(
    ("line", "why", "message"),
    [(2, "x", "not broken"), (9, "x", "has 3 lines"), (0, "x", "from 1"), (2, " ", "why")],
)
def test_needless_declarations_are_refused(ledger, line, why, message):
    before = ledger.path.read_bytes()
    with pytest.raises(ValueError, match=message):
        declare_break(ledger.path, line, why)
    assert ledger.path.read_bytes() == before


@pytest.mark.parametrize("name", ["utf16", "invalid_utf8"])
def test_a_file_that_is_not_utf8_is_not_appended_to(tmp_path, name):
    path = shutil.copy(DATA / "ledger-faults" / f"{name}.jsonl", tmp_path / "log.jsonl")
    before = path.read_bytes()
    with pytest.raises(OSError, match="not UTF-8"):
        Ledger(path).append({"n": 1})
    assert path.read_bytes() == before


def test_a_chain_value_with_a_lone_surrogate_among_many_rows_gets_a_verdict(tmp_path):
    lines, chain = [], GENESIS
    for number in range(300):
        line, chain = seal(chain, b'{"n": %d}' % number)
        lines.append(line)
    lines.insert(200, b'{"n": 0, "chain": "\\udc80"}\n')
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"".join(lines))
    assert verify_file(path).first_break.startswith("line 201")
