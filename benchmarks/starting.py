"""What an application pays before its first tool call, and for spans that are not about tools."""

import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import SpanKind
from timing import interleaved, report, whole_process

from arcaeon_instrument import instrument

ROUNDS = 9
SDK = "importing the OpenTelemetry SDK"
OURS = "importing and calling instrument()"
SPANS = {
    "httpx": (SpanKind.CLIENT, {"http.request.method": "GET", "url.full": "https://shop.example/orders"}),
    "psycopg": (SpanKind.CLIENT, {"db.system": "postgresql", "db.statement": "SELECT 1"}),
    "fastapi": (SpanKind.SERVER, {"http.request.method": "GET", "http.route": "/orders"}),
}


def processor_seconds() -> float:
    """Return the processor time of the children so far. Other work on the machine changes that little."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def starting(folder: Path) -> None:
    # An installed package has its bytecode, so both sides may keep theirs.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    os.environ["ARCAEON_STORE"] = str(folder / "store")
    programs = {
        "starting Python": "pass",
        SDK: "import opentelemetry.sdk.trace",
        OURS: "from arcaeon_instrument import instrument; instrument('billing')",
    }
    measured: dict[str, list[tuple[float, float]]] = {name: [] for name in programs}
    for _ in range(ROUNDS):
        for name, program in programs.items():
            before = processor_seconds()
            _, megabytes = whole_process("-c", program)
            measured[name].append((processor_seconds() - before, megabytes))
    seconds = {name: statistics.median(each[0] for each in runs) for name, runs in measured.items()}
    print("Processor time of a whole process:")
    for name in programs:
        print(f"  {name}: {seconds[name] * 1000:.0f} ms")
    print(f"  peak memory with instrument(): {measured[OURS][-1][1]:.0f} MB")
    ratio = seconds[OURS] / seconds[SDK]
    report("instrument() against the SDK", ratio, "at most 3", ratio <= 3)


def unsampled_spans(folder: Path) -> None:
    unpatched = Tracer.start_span
    plain = TracerProvider(ParentBased(ALWAYS_OFF))
    watched = TracerProvider(ParentBased(ALWAYS_OFF))
    instrument("billing", store=folder / "store", tracer_provider=watched)

    def one_span(provider: TracerProvider, library: str) -> Callable[[], None]:
        tracer = provider.get_tracer(f"opentelemetry.instrumentation.{library}")
        if provider is plain:
            tracer.start_span = unpatched.__get__(tracer)  # `instrument()` has patched the class.
        kind, attributes = SPANS[library]

        def work() -> None:
            with tracer.start_as_current_span("GET", kind=kind, attributes=attributes):
                pass

        return work

    print("A span that the sampler drops:")
    for library in SPANS:
        contenders = {"without": one_span(plain, library), "with": one_span(watched, library)}
        times = interleaved(contenders, 500, clock=time.thread_time)
        print(f"  {library}: {times['without']:.1f} microseconds without us, {times['with']:.1f} with us")
        ratio = times["with"] / times["without"]
        report(f"{library} with us against without", ratio, "at most 1.5", ratio <= 1.5)


def run(folder: Path) -> None:
    starting(folder)
    unsampled_spans(folder)
