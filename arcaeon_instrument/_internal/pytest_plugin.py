"""The pytest fixture `agent_ledger`.

pytest loads this module in every project that has the package installed. So it adds no hook and no option,
and imports nothing of ours until a test asks for the fixture.
"""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from arcaeon_instrument import RecordedCall, RecordedRun, Recorder

# A test must not use the keys of a real store, or publish to its witness and its timestamp services.
_OF_THE_REAL_STORE = ("_KEY", "_WITNESS", "_CALENDARS", "_TSA", "_RUN")


class AgentLedger:
    """What an agent has recorded during one test, in the folder `store`."""

    def __init__(self, store: Path) -> None:
        self.store = store

    @property
    def recorder(self) -> "Recorder":
        """The recorder that is in use."""
        from arcaeon_instrument._internal.recording.recorder import installed_recorder

        recorder = installed_recorder()
        # An empty list of calls would otherwise pass a test that no tool ran.
        if recorder is None or recorder.store.location != os.path.realpath(self.store):
            pytest.fail(
                "agent_ledger sees no calls, because uninstrument() or instrument(store=...) was called "
                "during the test. Leave out `store`, or pass agent_ledger.store."
            )
        return recorder

    def calls(self, **filters: Any) -> "list[RecordedCall]":
        """Return the calls that match the filters of `find_calls`, oldest first."""
        from arcaeon_instrument import find_calls

        return self._listed(find_calls(self.store, **filters), filters)

    def runs(self, **filters: Any) -> "list[RecordedRun]":
        """Return the runs that match the filters of `find_runs`, oldest first."""
        from arcaeon_instrument import find_runs

        return self._listed(find_runs(self.store, **filters), filters)

    def _listed(self, found: Iterator[Any], filters: dict[str, Any]) -> list[Any]:
        from arcaeon_instrument._internal.ledger.names import any_matches

        recorder = self.recorder
        recorder.flush()
        # A search refuses a namespace that has no ledger. In a test, it only means that nothing was called.
        wanted = filters.get("namespace") or "*"
        patterns = [wanted] if isinstance(wanted, str) else wanted
        has_a_ledger = any(any_matches(patterns, name.namespace) for name in recorder.store.ledgers())
        return list(found) if has_a_ledger else []


@pytest.fixture
def agent_ledger(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[AgentLedger]:
    """Record this test's tool calls into a temporary store. `agent_ledger.calls(**filters)` lists them.

    If the application has already called `instrument()`, its namespace, policy and other options apply.
    """
    from arcaeon_instrument._internal.install import switch_to
    from arcaeon_instrument._internal.recording.options import VARIABLES, default_namespace
    from arcaeon_instrument._internal.recording.recorder import Recorder, installed_recorder, redirected

    applications = installed_recorder()
    switch_to(None, [])  # This stops the background tasks, which would publish the temporary store.
    store = tmp_path_factory.mktemp("agent-ledger")
    for name in VARIABLES:
        if name.endswith(_OF_THE_REAL_STORE):
            monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ARCAEON_STORE", os.fspath(store))
    try:
        with redirected(applications, store) if applications else nullcontext():
            switch_to(applications or Recorder(default_namespace()), [])
            try:
                yield AgentLedger(store)
            finally:
                switch_to(None, [])
    finally:
        switch_to(applications, [])
