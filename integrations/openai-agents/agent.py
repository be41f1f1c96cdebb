import sys

from agents import Agent, Runner, function_tool, set_default_openai_api

from arcaeon_instrument import context, instrument

instrument("billing")
set_default_openai_api("chat_completions")


@function_tool
def refund(invoice: str) -> str:
    """Refunds an invoice."""
    return f"{invoice} is refunded"


with context(subject="customer-812"):
    print(
        Runner.run_sync(Agent("billing", model=sys.argv[1], tools=[refund]), "Refund INV-1042.").final_output
    )
