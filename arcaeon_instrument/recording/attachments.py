"""Binding what a tool read or wrote to its call."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.recording.artefacts import bind_artefact
from arcaeon_instrument.recording.execution import enclosing


def attach(artefact: Any) -> Row:
    """Inside a tool: bind an artefact, or any source that `bind_artefact` takes, to the running call."""
    is_bound = isinstance(artefact, Mapping) and {"digest", "recipe", "source_meta"} <= artefact.keys()
    bound = copy.deepcopy(dict(artefact)) if is_bound else bind_artefact(artefact)
    if execution := enclosing():
        execution.attachments.append(bound)
    else:
        warnings.warn("attach() was called outside a recorded tool call, so nothing was bound", stacklevel=2)
    return bound
