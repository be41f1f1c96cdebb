from opentelemetry.sdk.trace import TracerProvider

from arcaeon_instrument import LedgerSpanProcessor, Recorder

provider = TracerProvider()
provider.add_span_processor(LedgerSpanProcessor(Recorder("billing")))

# Your framework makes spans like this one.
attributes = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "refund",
    "gen_ai.tool.call.arguments": '{"invoice": "INV-1042"}',
    "arcaeon.subject": "customer-812",
}
with provider.get_tracer("shop").start_as_current_span("execute_tool refund", attributes=attributes) as span:
    span.set_attribute("gen_ai.tool.call.result", "INV-1042 is refunded")
