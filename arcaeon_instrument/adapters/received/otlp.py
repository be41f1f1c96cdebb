"""What OTLP's two encodings share."""

import time

from arcaeon_instrument.adapters.spans.notes import Span
from arcaeon_instrument.errors import InvalidInputError

ERROR = SERVER = 2  # a status code, and a span kind
MAX_SPANS = 100_000

_SAYS_IF_REMOTE, _IS_REMOTE = 0x100, 0x200
_DAY_NS = 86_400 * 10**9


class TooManySpans(InvalidInputError):
    def __init__(self) -> None:
        super().__init__(f"one request or document has at most {MAX_SPANS:,} spans")


class Batch:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.rejected = 0  # for want of ids
        self._now_ns = time.time_ns()

    def expect(self, more: int) -> None:
        if len(self.spans) + self.rejected + more > MAX_SPANS:
            raise TooManySpans

    def add(self, span: Span) -> None:
        if not (span.trace_id and span.span_id):
            self.rejected += 1
            return
        # A sender's clock may be unset or wild, and a run that ends in the future could never be sealed.
        latest = self._now_ns + _DAY_NS
        if not 0 < span.start_ns < latest:
            span.start_ns = span.end_ns if 0 < span.end_ns < latest else 1  # the same when it is sent again
        if not span.start_ns <= span.end_ns < latest:
            span.end_ns = span.start_ns
        self.spans.append(span)


def parent_is_remote(flags: int) -> bool | None:
    return bool(flags & _IS_REMOTE) if flags & _SAYS_IF_REMOTE else None
