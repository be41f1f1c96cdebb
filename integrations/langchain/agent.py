from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from arcaeon_instrument import context, instrument
from arcaeon_instrument.demo.script import ScriptedModel, asks

instrument("billing", principal="agent://billing-7", capability_version="v3")


@tool
def refund(invoice: str) -> str:
    """Refund an invoice."""
    return f"{invoice} is refunded"


# For a real model, put its name here, as `create_agent` spells it: "provider:model".
model = ScriptedModel(replies=[asks(("refund", {"invoice": "INV-1042"})), AIMessage("Done.")])

with context(subject="customer-812"):
    state = create_agent(model, [refund]).invoke({"messages": "Refund INV-1042."})
print(state["messages"][-1].text)
