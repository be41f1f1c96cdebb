import re
import sqlite3
from contextlib import closing

from arcaeon.record.ledger import verify_file as their_verify
from helpers import cli, ledger_of, outline, rows, stored_bytes

from arcaeon_instrument.demo.agent import API_KEY


def test_the_demo(tmp_path):
    done = cli("demo", "--folder", "shop")
    store = tmp_path / "shop" / "agent-audit"
    assert done.returncode == 0 and "create_agent" in done.stdout
    edited = re.search(r"edits line (\d+) and turns the declined card", done.stdout)[1]
    assert f"BROKEN at line {edited}: chain mismatch" in done.stdout
    assert "erased the content of 1 call " in done.stdout and "can still be read: 4." in done.stdout
    assert rows(store)[int(edited) - 1]["status"] == "error"
    assert outline(store) == [
        ("charge_card", "error"),
        ("list_invoices", "ok"),
        ("read_gateway_settings", "ok"),
        ("refund", "ok"),
        ("refund", "unfinished"),
    ]
    with closing(sqlite3.connect("shop/shop.db")) as shop:
        assert shop.execute("SELECT count(*) FROM invoices WHERE state = 'refunded'").fetchone() == (2,)
    assert (
        API_KEY.encode() not in stored_bytes(store) and their_verify(ledger_of(store), strict=True).ok is True
    )
    assert "not empty" in cli("demo", "--folder", "shop").stderr
