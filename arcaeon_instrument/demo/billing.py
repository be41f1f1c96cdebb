"""A shop's billing tools, on SQLite and files. Nothing here knows of the ledger but one `attach`."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from langchain_core.tools import BaseTool, ToolException, tool

from arcaeon_instrument.recording.attachments import attach

API_KEY = "sk_live_" + "demoOnlyNotARealKey0123456789"  # in two parts, so that no scanner takes it for a leak
EXPIRED_CARD = "4000 0000 0000 0002"

_TABLES = """
CREATE TABLE invoices (id TEXT PRIMARY KEY, customer TEXT, cents INTEGER, state TEXT);
INSERT INTO invoices VALUES
  ('INV-1041', 'customer-812', 4900, 'paid'), ('INV-1042', 'customer-812', 4900, 'paid'),
  ('INV-2207', 'customer-377', 12000, 'open'), ('INV-3150', 'customer-954', 8800, 'paid');
"""


def open_shop(folder: Path) -> None:
    (folder / "receipts").mkdir(parents=True)
    (folder / "gateway.env").write_text(f"GATEWAY_API_KEY={API_KEY}\nGATEWAY_REGION=eu\n")
    with _database(folder) as database:
        database.executescript(_TABLES)


@contextmanager
def _database(folder: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(folder / "shop.db")) as database, database:
        database.row_factory = sqlite3.Row
        yield database


def billing_tools(folder: Path, during_refund: Callable[[], None] = lambda: None) -> list[BaseTool]:
    def move(invoice: str, state: str, to: str) -> None:
        with _database(folder) as database:
            change = "UPDATE invoices SET state = ? WHERE id = ? AND state = ?"
            if not database.execute(change, (to, invoice, state)).rowcount:
                raise ToolException(f"there is no {state} invoice {invoice}")

    @tool
    def list_invoices(customer: str) -> list[dict[str, Any]]:
        """List a customer's invoices."""
        with _database(folder) as database:
            found = database.execute("SELECT id, cents, state FROM invoices WHERE customer = ?", (customer,))
            return [dict(row) for row in found]

    @tool
    def read_gateway_settings() -> str:
        """Read the payment gateway's settings."""
        return (folder / "gateway.env").read_text()

    @tool
    def charge_card(invoice: str, card_number: str) -> str:
        """Pay an open invoice by card."""
        if card_number.replace(" ", "") == EXPIRED_CARD.replace(" ", ""):
            raise ToolException(f"card {card_number} was declined")
        move(invoice, "open", "paid")
        return f"{invoice} is paid"

    @tool
    def refund(invoice: str, reason: str) -> str:
        """Refund a paid invoice, and write its receipt."""
        move(invoice, "paid", "refunded")
        during_refund()
        receipt = folder / "receipts" / f"{invoice}.txt"
        receipt.write_text(f"{invoice} was refunded: {reason}\n", encoding="utf-8")
        attach(receipt)
        return f"{invoice} is refunded"

    charge_card.handle_tool_error = refund.handle_tool_error = True
    return [list_invoices, read_gateway_settings, charge_card, refund]
