"""The adapter for LangChain and LangGraph, which works through callbacks.

`handler` receives the callbacks. `tools` follows the calls that get callbacks of their own, `graphs` finds
those that get none, and `pauses` records the waits for a person and the decisions.
"""

# This import may make `instrument()` load the adapter, so it has to come before any of these modules begins.
import langchain_core  # noqa: F401
