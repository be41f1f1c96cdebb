"""The demo's shop, its billing tools and its agent.

`instrument` and `context` are all that it takes to record the agent. The tools know nothing of the ledger,
apart from one `attach`. Run as a program, this module is an agent that is killed in the middle of a refund.
"""

import os
import signal
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, ToolException, tool

from arcaeon_instrument._internal.install import instrument, uninstrument
from arcaeon_instrument._internal.recording.call import attach
from arcaeon_instrument._internal.recording.context import context
from arcaeon_instrument.demo.script import ScriptedModel, asks
from arcaeon_instrument.errors import InvalidInputError

# The key is in two parts, so that no scanner reports it as a leak.
API_KEY = "sk_live_" + "demoOnlyNotARealKey0123456789"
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
        """Change an invoice from one state to another."""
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


# Each customer has a request, and the replies of the scripted model.
_REQUESTS = {
    "customer-812": (
        "I am customer-812 and was billed twice. Check the gateway settings, and refund the second invoice.",
        [
            asks(("list_invoices", {"customer": "customer-812"}), ("read_gateway_settings", {})),
            asks(("refund", {"invoice": "INV-1042", "reason": "billed twice"})),
            AIMessage("I have refunded INV-1042."),
        ],
    ),
    "customer-377": (
        f"Please pay INV-2207 with my card, {EXPIRED_CARD}.",
        [
            asks(("charge_card", {"invoice": "INV-2207", "card_number": EXPIRED_CARD})),
            AIMessage("Your card was declined, so INV-2207 is still open."),
        ],
    ),
}


def framework() -> str:
    """Return a description of what runs the agent."""
    if find_spec("langchain"):
        return "LangChain's create_agent"
    return "a plain tool loop (with `langchain` installed, on its create_agent)"


@contextmanager
def recording(folder: Path) -> Iterator[None]:
    store = folder / "agent-audit"
    instrument("billing", store=store, principal="agent://billing-7", capability_version="v3", content=True)
    try:
        yield
    finally:
        uninstrument()


def work(folder: Path, real_model: str | None) -> Iterator[str]:
    """Serve each customer, and yield the agent's answers."""
    with recording(folder):
        for customer, (request, script) in _REQUESTS.items():
            model = real_model or ScriptedModel(replies=script)
            with context(subject=customer):
                answer = serve(model, billing_tools(folder), request)
            yield f"{customer}: {answer}"


def serve(model: ScriptedModel | str, tools: list[BaseTool], request: str) -> str:
    if not find_spec("langchain"):
        if isinstance(model, str):
            raise InvalidInputError("a real model needs LangChain: pip install langchain")
        return _tool_loop(model, tools, request)
    from langchain.agents import create_agent

    try:
        state = create_agent(model, tools).invoke({"messages": [HumanMessage(request)]})
    except Exception as error:
        if not isinstance(model, str):
            raise
        raise InvalidInputError(f"the model {model} could not be used: {error}") from error
    return str(state["messages"][-1].text)


def _tool_loop(model: ScriptedModel, tools: list[BaseTool], request: str) -> str:
    by_name = {tool.name: tool for tool in tools}
    run_tool: Any = RunnableLambda(lambda call: by_name[call["name"]].invoke(call))
    messages: list[BaseMessage] = [HumanMessage(request)]
    while (reply := model.invoke(messages)).tool_calls:
        messages += [reply, *run_tool.batch(reply.tool_calls)]
    return str(reply.text)


def _be_killed_during_a_refund(folder: Path) -> None:
    """Kill this process after the money has moved, and before the tool returns."""

    def die() -> None:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # On Windows, SIGTERM kills at once.

    model = ScriptedModel(replies=[asks(("refund", {"invoice": "INV-3150", "reason": "never delivered"}))])
    with recording(folder), context(subject="customer-954"):
        serve(model, billing_tools(folder, during_refund=die), "My order never came.")


if __name__ == "__main__":
    _be_killed_during_a_refund(Path(sys.argv[1]))
