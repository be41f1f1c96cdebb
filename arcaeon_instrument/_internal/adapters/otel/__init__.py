"""The OpenTelemetry adapter, which records the tool calls that spans describe.

`vocabularies`, `values` and `spans` read one span, and `tree` decides which calls a trace's spans stand
for. These four do not import the OpenTelemetry SDK, and `adapters.receiver` uses them too. `processor`,
`exporter` and `provider` connect them to the SDK in this process.
"""
