"""An agent whose process is killed after the money has moved, and before its tool returns."""

import os
import signal
import sys
from pathlib import Path

from arcaeon_instrument.demo.agent import recording, serve
from arcaeon_instrument.demo.billing import billing_tools
from arcaeon_instrument.demo.script import ScriptedModel, asks
from arcaeon_instrument.recording.scope import context


def _die() -> None:
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows kills at once on either


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = ScriptedModel(replies=[asks(("refund", {"invoice": "INV-3150", "reason": "never delivered"}))])
    with recording(folder), context(subject="customer-954"):
        serve(model, billing_tools(folder, during_refund=_die), "My order never came.")
