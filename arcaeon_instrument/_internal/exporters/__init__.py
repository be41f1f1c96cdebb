"""Background work on a recorder's ledgers: verifying them, publishing them to witnesses, and sealing days.

Each piece of work is an OpenTelemetry span exporter, so that it fits into an existing pipeline.
"""
