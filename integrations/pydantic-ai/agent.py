import sys

from pydantic_ai import Agent

from arcaeon_instrument import context, instrument

instrument("billing")


def refund(invoice: str) -> str:
    """Refunds an invoice."""
    return f"{invoice} is refunded"


with context(subject="customer-812"):
    print(Agent(sys.argv[1], name="billing", tools=[refund]).run_sync("Refund INV-1042.").output)
