"""Periodic work on a recorder's ledgers, in the shape of OpenTelemetry exporters."""
