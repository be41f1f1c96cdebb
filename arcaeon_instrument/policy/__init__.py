"""Policies: which principals may call which tools, and with what."""
