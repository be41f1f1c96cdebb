"""OpenTelemetry, through spans."""
