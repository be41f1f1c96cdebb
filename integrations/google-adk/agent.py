import asyncio
import sys

from google.adk import Agent
from google.adk.runners import InMemoryRunner

from arcaeon_instrument import context, instrument

instrument("billing")


def refund(invoice: str) -> str:
    """Refunds an invoice."""
    return f"{invoice} is refunded"


with context(subject="customer-812"):
    runner = InMemoryRunner(Agent(name="billing", model=sys.argv[1], tools=[refund]))
    asyncio.run(runner.run_debug("Refund INV-1042."))
