"""Searching a store from Python."""

import os
from collections.abc import Callable, Iterator
from datetime import tzinfo
from typing import TypedDict, TypeVar, Unpack

from arcaeon_instrument.audit.filters import STATUSES, Filter, window
from arcaeon_instrument.audit.records import RecordedCall, RecordedRun
from arcaeon_instrument.audit.search import Search, searching
from arcaeon_instrument.audit.times import When
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError
from arcaeon_instrument.ledger.texts import storable
from arcaeon_instrument.store.opening import open_store

T = TypeVar("T")
Location = str | os.PathLike[str] | None


class Filters(TypedDict, total=False):
    namespace: str | None
    subject: str | None
    run: str | None
    tool: str | None
    status: str | None
    principal: str | None
    conversation: str | None
    text: str | None
    on: When | None
    since: When | None
    until: When | None
    tz: str | tzinfo | None


def find_calls(store: Location = None, **filters: Unpack[Filters]) -> Iterator[RecordedCall]:
    """The calls that `log` would list, oldest first. Raises `DamagedLedgerError` on meeting a break."""
    if filters.get("status") not in (None, *STATUSES):
        raise InvalidInputError(f"status is one of: {', '.join(STATUSES)}")
    return _checked(store, filter_of(filters), Search.calls)


def find_runs(store: Location = None, **filters: Unpack[Filters]) -> Iterator[RecordedRun]:
    """The runs that `runs` would list, oldest first. Raises `DamagedLedgerError` on meeting a break."""
    return _checked(store, filter_of(filters), Search.runs)


def filter_of(filters: Filters) -> Filter:
    if unknown := filters.keys() - Filters.__annotations__.keys():
        raise InvalidInputError(f"there is no filter {min(unknown)!r}")
    times = window(filters.get("on"), filters.get("since"), filters.get("until"), filters.get("tz"))
    texts = {
        name: storable(str(value))
        for name, value in filters.items()
        if value is not None and name not in ("on", "since", "until", "tz")
    }
    return Filter(**texts, **times)


def _checked(store: Location, wanted: Filter, find: Callable[[Search, Filter], Iterator[T]]) -> Iterator[T]:
    with searching(open_store(store), wanted.namespace) as search:
        for found in find(search, wanted):
            if search.breaks:
                break
            yield found
        if search.breaks:
            raise DamagedLedgerError(f"this record is broken: {search.breaks[0]}")
