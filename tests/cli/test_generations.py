import time
from datetime import UTC, datetime

import tampering
from helpers import calls, cli, ledger_of, record, reports, rows, start_python, stored_bytes, verdict

from arcaeon_instrument import Ledger, record_tool


def test_a_call_may_span_a_rotation(store, recorder):
    record_tool(lambda: cli("rotate").stdout, recorder=recorder)()
    recorder.flush()
    (call,) = calls(store)
    assert call["result"] == "billing has ended; new rows go to billing@2.\n"
    assert rows(store)[-1]["op"] == "ledger.close" and rows(store, "billing@2")[0]["reason"] == "rotated"
    assert verdict(store, strict=True, require={"complete"})
    assert cli("prove", "--call", call["call"]).stdout.count('"row"') == 2


def test_writers_lose_nothing_to_rotations_and_add_nothing_to_a_closed_generation(store):
    record(store)
    code = """
        from arcaeon_instrument import Recorder, record_tool
        list(map(record_tool(id, recorder=Recorder("billing")), range(900)))
    """
    writers = [start_python(code) for _ in range(2)]
    assert [cli("rotate").returncode for _ in range(4)] == [0] * 4
    assert [writer.communicate()[1] for writer in writers] == ["", ""]
    assert verdict(store, strict=True, require={"complete"}) and len(calls(store)) == 1801
    assert all(rows(store, report.name)[-1]["op"] == "ledger.close" for report in reports(store)[:-1])


def test_the_next_generation_shows_a_cut_of_the_one_before(store):
    record(store, 2)
    record(store, 2)
    cli("rotate")
    tampering.cut_both(store, "billing")
    assert verdict(store).first_break == "billing: truncated: it has 6 rows, but billing@2 holds 11"


def test_a_crash_between_closing_and_opening_is_finished_by_the_next_writer(store):
    record(store)
    Ledger(ledger_of(store)).append({"op": "ledger.close"})
    record(store)
    assert verdict(store, strict=True) and rows(store, "billing@2")[0]["reason"] == "rotated"


def test_retiring_removes_rows_and_content_and_is_never_silent(store, recorder, monkeypatch):
    tool, now = record_tool(lambda word: None, recorder=recorder), time.time_ns()
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda: now - 3 * 86_400 * 10**9)
        tool("ancient")
    tool("dated")
    cli("rotate")
    since = datetime.now(UTC).isoformat()
    tool("current")
    recorder.flush()
    assert "in use" in cli("retire", "billing", "--through", 2).stderr
    assert "would be retired" in cli("retire", "billing", "--through", 1, "--dry-run").stdout and verdict(
        store
    )
    assert cli("retire", "billing", "--through", 1).stdout == "billing is retired.\n"
    assert "already" in cli("retire", "billing", "--through", 1).stdout
    assert (
        not any(word in stored_bytes(store) for word in (b"ancient", b"dated"))
        and not ledger_of(store).exists()
    )
    assert [
        cli("verify", *more).returncode for more in ([], ["--since", "2001-01-01"], ["--since", since])
    ] == [3, 3, 0]
    assert [call["arguments"] for call in calls(store)] == [{"word": "current"}]
    assert cli("head").returncode == cli("pin", "--witness", "pins.jsonl").returncode == 0


def test_after_damage_an_operator_can_verify_what_followed_and_retire_the_rest(store):
    record(store)
    tampering.remint(store, "billing")
    record(store)
    since = datetime.now(UTC).isoformat()
    assert (cli("verify").returncode, cli("verify", "--since", since).returncode) == (1, 0)
    assert "It was broken" in cli("retire", "billing", "--through", 1).stdout
    done = cli("verify")
    assert done.returncode == 3 and "Generation 1 was broken when it was retired" in done.stdout
