"""Spans from another process, in OTLP: read, masked, put together by trace, and recorded once."""
