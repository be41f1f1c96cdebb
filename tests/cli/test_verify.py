import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import DATA, alter_envelope, cli, content_of, ledger_of, record, run_python

from arcaeon_instrument import Recorder, record_tool
from arcaeon_instrument._internal.cli import verify

FAULTS = DATA / "ledger-faults"


@pytest.fixture(autouse=True)
def recorded(store):
    for namespace in ("billing", "support"):
        with Recorder(namespace, store=store) as recorder:
            record_tool(lambda cents: "paid", recorder=recorder, name="pay")(500)


def replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "where", [(), ("agent-audit",), ("agent-audit/ledgers",), ("--store", "agent-audit")]
)
def test_an_honest_store_verifies_and_says_what_is_not_ruled_out(where):
    done = cli("verify", *where)
    assert done.returncode == 0 and "billing: verified. 4 rows, 1 call." in done.stdout
    assert "Truncation is not ruled out" in done.stdout


@pytest.mark.parametrize(
    ("tamper", "status", "said"),
    [
        (lambda store: replace(ledger_of(store), b'"ok"', b'"error"'), 1, "BROKEN at line 3: chain mismatch"),
        (
            lambda store: alter_envelope(store, b":500", b":100"),
            1,
            "line 2: its content has been altered",
        ),
        (lambda store: content_of(store).unlink(), 3, "2 envelopes missing"),
        (lambda store: ledger_of(store).unlink(), 1, "file is missing"),
        (lambda store: ledger_of(store).write_bytes(b""), 1, "emptied"),
        (
            lambda store: shutil.copy(ledger_of(store, "support"), ledger_of(store)),
            1,
            "holds the ledger support",
        ),
        (lambda store: shutil.rmtree(store / "private"), 0, "2 envelopes not checked"),
        (shutil.rmtree, 1, "no ledgers"),
    ],
)
def test_what_was_done_to_a_store_is_named(store, tamper, status, said):
    tamper(store)
    done = cli("verify")
    assert done.returncode == status and said in done.stdout + done.stderr


def test_a_file_in_a_store_is_checked_with_its_content_and_a_copy_elsewhere_without(store):
    alter_envelope(store, b":500", b":100")
    assert cli("verify", ledger_of(store)).returncode == 1
    assert cli("verify", shutil.copy(ledger_of(store), "copy.jsonl")).returncode == 0


def test_every_path_is_checked_and_the_worst_decides():
    good, bounded, bad = (FAULTS / f"{name}.jsonl" for name in ("bom", "torn_declared", "dup_key"))
    assert [
        cli("verify", *paths).returncode for paths in ([good], [good, bounded], [good, bad, bounded])
    ] == [0, 3, 1]
    assert cli("verify", "--strict", bounded).returncode == cli("verify", good, "nowhere").returncode == 1


def test_json_has_arcaeons_keys():
    result = json.loads(cli("verify", "--json", FAULTS / "disk_full.jsonl").stdout)
    assert (result["ok"], result["first_break"], result["breaks"]) == (False, "line 4: unparseable", 1)
    assert {"rows", "chained", "prechain", "verified_scope", "declared_breaks", "declared"} < result.keys()
    assert [ledger["ledger"] for ledger in json.loads(cli("verify", "--json").stdout)["ledgers"]] == [
        "billing",
        "support",
    ]


def test_a_pipe_is_read_and_a_device_refused(store):
    assert cli("verify", "/dev/stdin", stdin=ledger_of(store).read_bytes()).returncode == 0
    assert "Not a regular file" in cli("verify", "/dev/zero").stdout


def test_verifying_writes_nothing_and_loads_no_framework(store):
    os.unlink(f"{ledger_of(store)}.lock")
    ledger_of(store).write_bytes(ledger_of(store).read_bytes()[:-9])
    before = sorted(store.rglob("*"))
    code = """
        import atexit, sys
        from arcaeon_instrument._internal.cli.main import main
        heavy = {"langchain_core", "opentelemetry", "pydantic", "rich"}
        atexit.register(lambda: print(heavy & set(sys.modules)))
        main()
    """
    assert run_python(code, "verify", status=1).endswith("set()\n")
    assert sorted(store.rglob("*")) == before


def test_long_work_shows_progress_and_short_work_none(monkeypatch, capsys):
    verify.ProgressLine()("billing", 1, 2)
    monkeypatch.setattr(verify, "QUIET_SECONDS", 0)
    verify.ProgressLine()("billing", 5_000_000, 20_000_000)
    assert capsys.readouterr() == ("", "Checking billing: 25% of 20 MB\n")


@pytest.mark.parametrize("arguments", [["verify", "--nope"], ["nope"], ["log", "--on", "25/08"], []])
def test_wrong_usage_is_exit_1(arguments):
    assert cli(*arguments).returncode == 1


def test_a_renamed_copy_of_the_ledgers_is_told_what_to_do(store):
    record(store)
    assert (
        "give it that name again" in cli("verify", shutil.copytree(store / "ledgers", "handed-over")).stdout
    )
    assert cli("verify", shutil.move("handed-over", "ledgers")).returncode == 0


def test_one_file_that_a_writer_found_gone_is_not_verified_in_full(store):
    record(store)
    ledger_of(store).rename("away")
    record(store)
    Path("away").rename(ledger_of(store))
    assert [cli("verify", path).returncode for path in (store, ledger_of(store))] == [3, 3]
