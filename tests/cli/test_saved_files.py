"""Files as people save or type them give the same result, or a message that names the cause."""

import json
from pathlib import Path

import pytest
from helpers import cli, outline
from traces import made

from arcaeon_instrument import InvalidInputError, Ledger, verify_file
from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument._internal.policy.rules import CallPolicy


def laid_out(number):
    return json.dumps(made(number, name=f"execute_tool t{number}"), indent=2) + "\n"


def test_a_ledger_with_cr_line_ends_is_not_taken_for_a_torn_line():
    ledger = Ledger("log.jsonl")
    for number in range(3):
        ledger.append({"n": number})
    ledger.path.write_bytes(saved := ledger.path.read_bytes().replace(b"\n", b"\r"))
    assert "CR alone" in verify_file(ledger.path).first_break
    Ledger("log.jsonl").append({"n": 3})
    assert ledger.path.read_bytes().startswith(saved)


def test_a_ledger_of_one_torn_line_is_not_called_absent():
    Path("log.jsonl").write_text('{"n": ')
    done = cli("verify", "log.jsonl")
    assert done.returncode == 3 and "torn" in done.stdout and "not here" not in done.stdout


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_documents_laid_out_one_after_another_are_all_imported(store, line_end):
    Path("spans.json").write_text(laid_out(1) + laid_out(2) + "\n" + laid_out(3), newline=line_end)
    assert cli("import", "spans.json").returncode == 0
    assert outline(store) == [("t1", "ok"), ("t2", "ok"), ("t3", "ok")]


def test_a_title_above_a_document_is_one_fault(store):
    Path("spans.json").write_text("// from staging\n" + laid_out(1))
    (fault,) = cli("import", "spans.json").stderr.splitlines()
    assert "line 1:" in fault and outline(store) == [("t1", "ok")]


def test_a_fault_in_a_document_that_is_laid_out_is_given_by_its_line():
    text = "\n" + laid_out(1) + laid_out(2).replace("256", "oops")
    Path("spans.json").write_text(text)
    line = text[: text.index("oops")].count("\n") + 1
    assert f"line {line}: this is not OTLP/JSON" in cli("import", "spans.json").stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('version =\xa0"1"', "NO-BREAK SPACE"),
        ("\nversion = \u201c1\u201d", "line 2.*LEFT DOUBLE QUOTATION MARK"),
        ('version = "1"\nmode = "Enforce"', 'write "enforce" or "observe"'),
    ],
)
def test_a_policy_that_looks_right_is_refused_with_the_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        CallPolicy(text, "p.toml")


def test_a_proof_with_half_a_character_in_a_key_is_refused():
    assert "not a proof" in cli("verify-proof", "-", stdin=b'{"\\ud800": 1}').stderr


def test_a_last_line_past_the_limit_is_a_break_since_no_append_sets_it_aside(tmp_path):
    Ledger(path := tmp_path / "long.jsonl").append({"n": 1})
    with path.open("ab") as file:
        file.write(b'{"text": "' + b"x" * MAX_ROW_BYTES)
    assert verify_file(path).ok is False
