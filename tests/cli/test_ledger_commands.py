import json
from pathlib import Path

import pytest
from helpers import cli

from arcaeon_instrument import Ledger


def test_append_head_and_declare_break():
    cli("append", "log.jsonl", '{"tool": "café"}', "--principal", "me")
    chain = cli("append", "log.jsonl", stdin=b'\xef\xbb\xbf{\r\n  "n": 2\r\n}\r\n').stdout.strip()
    assert cli("head", "log.jsonl").stdout.startswith(f"arcaeon-ledger head chain={chain} rows=2 ")
    assert next(iter(Ledger("log.jsonl")))["authority"]["principal"] == "me"

    Path("log.jsonl").write_bytes(Path("log.jsonl").read_bytes().replace(b'"n": 2', b'"n": 3'))
    broken = cli("head", "log.jsonl")
    assert (broken.returncode, broken.stdout) == (1, "") and "line 2" in broken.stderr
    assert "not broken" in cli("declare-break", "log.jsonl", 1, "why").stderr
    assert json.loads(cli("declare-break", "log.jsonl", 2, "my edit", "--json").stdout)["orphan_line"] == 2
    assert cli("verify", "log.jsonl").returncode == cli("head", "log.jsonl").returncode == 3


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"{tool: 1}", "column 2"),
        (b"", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": 1, "a": 2}', "duplicate key 'a'"),
        (b'{"chain": 1}', "'chain'"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b'{"a": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_record_is_refused_with_its_cause(record, cause):
    done = cli("append", "log.jsonl", stdin=record)
    assert done.returncode == 1 and cause in done.stderr and not Path("log.jsonl").exists()


@pytest.mark.parametrize("arguments", [["head", "none"], ["declare-break", "none", 1, "why"]])
def test_a_missing_file_is_named(arguments):
    done = cli(*arguments)
    assert done.returncode == 1 and "No such file" in done.stderr
