"""`verify --replay`. It is apart from `verify`, because the policy engine is slow to import."""

from collections.abc import Sequence
from datetime import UTC
from pathlib import Path

from arcaeon_instrument._internal.cli import tables
from arcaeon_instrument._internal.cli.output import counted, say
from arcaeon_instrument._internal.policy.rules import CallPolicy
from arcaeon_instrument._internal.search.filters import Filter
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.search.replay import Judged, Replay, replay
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument.errors import InvalidInputError

_MOST_DOUBTS_NAMED = 10


def replay_in(places: Sequence[Path | str | None], namespaces: tuple[str, ...], policy_path: str) -> Replay:
    policy, result = CallPolicy.read(policy_path) if policy_path else None, Replay()
    for place in places:
        store, only = open_store(place), namespaces
        if isinstance(place, Path) and not place.is_dir():
            around = store_around(place.resolve())
            if not around:
                raise InvalidInputError(f"a replay needs the content of {place}, so give its store")
            store, only = around[0], (around[1].namespace,)
        with searching(store, only) as search:
            replay(search, Filter(only), policy, result)
            result.is_broken |= bool(search.breaks)
    return result


def print_replay(result: Replay) -> None:
    for judged in result.violations:
        say(f"Violation: {_described(judged)}", "red")
    for judged in result.cannot_tell[:_MOST_DOUBTS_NAMED]:
        say(f"Cannot tell: {_described(judged)}", "yellow")
    counts = result.counts
    say(
        f"Replayed: {counts['allowed']:,} allowed, {counted(counts['violation'], 'violation')}, "
        f"{counts['cannot_tell']:,} cannot tell, {counts['stopped']:,} never ran."
    )


def _described(judged: Judged) -> str:
    rule = f" (rule {judged.rule!r})" if judged.rule else ""
    when = f"{tables.moment(judged.started, UTC)} UTC"
    return f"{judged.tool} by {judged.principal}, call {judged.call[:12]} at {when}: {judged.why}{rule}."
