"""Which of a model's requests really ran inside a stretch of work, such as a graph's node."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from arcaeon_instrument.recording.events import Request
from arcaeon_instrument.recording.execution import Execution, enclosing
from arcaeon_instrument.recording.scope import Scope, current_scope

Asked = Mapping[str, Any]  # a model's request: its `id`, `name` and `args`


class _Ran(NamedTuple):
    tool: str
    tool_call_id: object
    arguments: Any


class Tally:
    __slots__ = ("_ambient", "_inside", "_is_open", "_outer", "_ran", "_scope", "requests")

    def __init__(self, requests: dict[str, Asked], scope: Scope) -> None:
        self.requests = requests
        self._ran: dict[str, _Ran] = {}
        self._inside, self._scope, self._ambient = enclosing(), scope, current_scope()
        self._outer, self._is_open = _innermost(), True
        _current.set(self)
        if requests:
            _expecting[self] = None

    def count(self, execution: Execution, request: Request) -> None:
        if self in _expecting:
            self._ran.setdefault(execution.id, _Ran(request.tool, request.tool_call_id, request.arguments))

    def close(self) -> list[Asked]:
        """Gives the requests that no call accounts for."""
        _expecting.pop(self, None)
        left, ran = list(self.requests.values()), list(self._ran.values())
        self._ran, self._inside, self._is_open = {}, None, False
        ran_ids = [each.tool_call_id for each in ran]
        left = [asked for asked in left if asked["id"] not in ran_ids]
        ran = [each for each in ran if not any(each.tool_call_id == known for known in self.requests)]
        # A hand-written node may not pass the id on, and may serve a request under another name.
        for serves in (_by_name_and_arguments, _by_name, _by_arguments):
            for asked in list(left):
                if (at := next((at for at, each in enumerate(ran) if serves(each, asked)), None)) is not None:
                    del ran[at]
                    left = [other for other in left if other is not asked]
        return left


_current: ContextVar[Tally | None] = ContextVar("arcaeon_tally", default=None)
_expecting: dict[Tally, None] = {}


def _innermost() -> Tally | None:
    tally = _current.get()
    while tally and not tally._is_open:
        tally = tally._outer
    return tally


def count(execution: Execution, request: Request) -> None:
    if not _expecting:
        return
    if tally := _innermost():
        if tally._inside is execution.parent:
            tally.count(execution, request)
    elif execution.parent is None:
        _adopt(execution, request)


def _adopt(execution: Execution, request: Request) -> None:
    """A node's own thread pool passes no context on, so its calls are known only by what they are."""
    ran = _Ran(request.tool, request.tool_call_id, request.arguments)
    waiting = [
        tally
        for tally in list(_expecting)
        if any(
            _by_name_and_arguments(ran, asked) and ran.tool_call_id in (None, asked["id"])
            for asked in tally.requests.values()
        )
    ]
    if waiting:
        min(waiting, key=lambda tally: len(tally._ran)).count(execution, request)
    if len(waiting) == 1 and ran.tool_call_id is not None:  # only then is it sure whose call this is
        request.scope = request.scope.over(current_scope()).over(waiting[0]._scope).over(waiting[0]._ambient)


def _by_name(ran: _Ran, asked: Asked) -> bool:
    return bool(ran.tool == asked["name"])


def _by_arguments(ran: _Ran, asked: Asked) -> bool:
    return bool(asked["args"]) and are_equal(ran.arguments, asked["args"])


def are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:  # arrays, for one, refuse to be compared
        return False


def _by_name_and_arguments(ran: _Ran, asked: Asked) -> bool:
    return _by_name(ran, asked) and (not asked["args"] or _by_arguments(ran, asked))
