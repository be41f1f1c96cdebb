"""The recorder that `@record_tool` uses when it is given none."""

from arcaeon_instrument.recording.options import from_environment
from arcaeon_instrument.recording.recorder import Recorder

DEFAULT_NAMESPACE = "default"

_installed: Recorder | None = None
_from_environment: dict[str, Recorder] = {}


def install_default(recorder: Recorder | None) -> None:
    global _installed
    _installed = recorder
    _from_environment.clear()


def default_recorder() -> Recorder:
    if _installed:
        return _installed
    namespace = from_environment("namespace") or DEFAULT_NAMESPACE
    key = f"{namespace} {from_environment('store')}"
    return _from_environment.get(key) or _from_environment.setdefault(key, Recorder(namespace))
