import asyncio
import os
import sys

from google.adk import Agent
from google.adk.runners import InMemoryRunner

from arcaeon_instrument import context, instrument

# Without this setting, the spans hold no arguments or results.
os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_ONLY"
instrument("billing")


def refund(invoice: str) -> str:
    """Refunds an invoice."""
    return f"{invoice} is refunded"


with context(subject="customer-812"):
    runner = InMemoryRunner(Agent(name="billing", model=sys.argv[1], tools=[refund]))
    asyncio.run(runner.run_debug("Refund INV-1042."))
