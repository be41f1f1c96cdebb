import json
import subprocess
import sys

import pytest
import tampering
from helpers import alter_envelope, cli, content_of, ledger_of

from arcaeon_instrument import Recorder, context, record_tool

KEYS = """namespace run call parent tool tool_call_id via status started ended subject authority decision
    arguments result error subjects on_behalf_of attributes"""


@pytest.fixture(autouse=True)
def recorded(store):
    with Recorder("billing", store=store) as recorder:
        with context(subject="customer-812"):
            record_tool(lambda note: note, recorder=recorder, name="pay")("\x1b[2J[red]\u202e\nforged line")
        with context(subject="customer-7", namespace="another"), pytest.raises(ZeroDivisionError):
            record_tool(lambda: 1 / 0, recorder=recorder, name="split")()


def listed(*arguments):
    return [json.loads(line) for line in cli("log", "--json", *arguments).stdout.splitlines()]


def test_json_has_the_documented_keys_in_order_of_time():
    first, second = listed()
    assert list(first) == KEYS.split() and (first["tool"], second["tool"]) == ("pay", "split")
    assert first["started"] <= first["ended"] < second["started"]
    assert "attachments" in listed("--full")[0]


def test_filters():
    today = listed()[0]["started"][:10]
    assert [call["tool"] for call in listed("--subject", "customer-812", "--on", today)] == ["pay"]
    for option in (["--status", "error"], ["--tool", "split"], ["--namespace", "another"]):
        assert [call["tool"] for call in listed(*option)] == ["split"]
    assert cli("log", "--on", "2001-01-01").stdout == "No calls match.\n"
    assert "no namespace 'biling'" in cli("log", "--namespace", "biling").stderr


def test_recorded_text_stays_text_in_the_table():
    table = cli("log").stdout
    assert len(table.splitlines()) == 3 and r"\x1b[2J[red]\u202e\nforged line" in table


@pytest.mark.parametrize("file", [content_of, ledger_of])
def test_a_tampered_record_is_never_listed_as_sound(store, file):
    if file is content_of:
        alter_envelope(store, b"forged", b"honest")
    else:
        file(store).write_bytes(file(store).read_bytes().replace(b'"pay"', b'"buy"'))
    done = cli("log", "--json")
    assert done.returncode == 1 and "broken" in done.stderr and "honest" not in done.stdout


def test_a_reader_that_leaves_early_causes_no_complaint():
    command = [sys.executable, "-m", "arcaeon_instrument", "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_reminted_or_emptied_ledger_and_missing_content_are_reported(store):
    content_of(store).unlink()
    assert "2 envelopes missing" in cli("log").stderr
    tampering.remint(store, "billing")
    assert "rewritten" in cli("log").stderr
    ledger_of(store).write_bytes(b"")
    assert cli("log").returncode == cli("head").returncode == cli("verify", ledger_of(store)).returncode == 1
