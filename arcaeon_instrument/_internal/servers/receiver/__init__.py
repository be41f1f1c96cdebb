"""The OTLP/HTTP receiver, which keeps the ledgers and their keys out of the agent's reach."""
