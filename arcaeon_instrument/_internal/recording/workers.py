"""Carrying a request's values into the threads and processes that work for it.

Python gives a pool's worker no context, or that of whichever request happened to start the worker. So the
methods that take work are wrapped, and each piece of work runs with the values of the code that submitted
it. Only this package's own state is carried, and no other library's context variable is touched.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from types import MethodType, ModuleType
from typing import Any

import wrapt

from arcaeon_instrument._internal.recording import blocks
from arcaeon_instrument._internal.recording.blocks import ROOT, Block, Handover, current_block, untied
from arcaeon_instrument._internal.recording.execution import by_span, current_execution, enclosing
from arcaeon_instrument._internal.recording.runs import Run, current_run, innermost_run, open_runs
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope

Wrapper = Callable[..., Any]

carried: list[ContextVar[Any]] = []  # An adapter adds the variables that a pool's threads need too.
set_up_for_children: object = None  # Unpickling this makes a spawned process record as this one does.

_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")  # The others go through these.
_installed: dict[str, object] = {}
_starting_worker = threading.local()


def install() -> None:
    """Wrap the standard library's pools, now or when they are imported. This imports none of them."""
    if "pools" in _installed or not _is_first("pools"):
        return
    _wrap(threading.Thread, "start", _start_thread)
    for module, name, methods, wrapper in (
        ("concurrent.futures.thread", "ThreadPoolExecutor", ["submit"], _submit_to_thread),
        ("concurrent.futures.process", "ProcessPoolExecutor", ["submit"], _submit_to_process),
        ("multiprocessing.pool", "Pool", _POOL_METHODS, _submit_to_pool),
        ("multiprocessing.process", "BaseProcess", ["start"], _start_process),
    ):
        for method in methods:
            wrapt.register_post_import_hook(partial(_wrap_in, name, method, wrapper), module)


def _is_first(step: str) -> bool:
    token = object()
    return _installed.setdefault(step, token) is token


def _wrap_in(name: str, method: str, wrapper: Wrapper, module: ModuleType) -> None:
    _wrap(getattr(module, name), method, wrapper)


def _wrap(owner: type, method: str, wrapper: Wrapper) -> None:
    if original := getattr(owner, method, None):

        @wraps(original)
        def wrapped(self: object, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, self, *args, **kwargs)

        setattr(owner, method, wrapped)


def _here() -> tuple[Block, Run | None]:
    execution = enclosing()
    block = current_block(execution.block if execution else None)
    return block, innermost_run(execution.run if execution else None)


# Threads


class _InThread:
    """Work that runs with the values, the call and the run of the code that made this object."""

    __slots__ = ("_function", "_handover", "_values")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._handover = Handover(untied(*_here()))
        self._values: dict[ContextVar[Any], Any] = {current_execution: enclosing(), current_run: None}
        self._values.update((variable, variable.get()) for variable in carried)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tokens = [variable.set(value) for variable, value in self._values.items()]
        try:
            return self._handover.run(partial(self._function, *args, **kwargs))
        finally:
            for token in tokens:
                token.var.reset(token)


def _submit_to_thread(submit: Wrapper, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    if args and callable(args[0]):
        # From Python 3.14, a subclass sends its work to other interpreters, and so has to pickle it.
        is_pickled = any(base.__name__ == "InterpreterPoolExecutor" for base in type(pool).__mro__)
        args = args if is_pickled else (_InThread(args[0]), *args[1:])
    return _for_any_request(submit, pool, *args, **kwargs)


def _for_any_request(submit: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Submit work. A worker that the pool starts for it will serve other requests too."""
    _starting_worker.is_shared = True
    try:
        return submit(*args, **kwargs)
    finally:
        _starting_worker.is_shared = False


def _is_for_one_request(worker: Any) -> bool:
    """Say whether a new thread or process works for its starter. One that serves a queue is a daemon."""
    return not (worker.daemon or getattr(_starting_worker, "is_shared", False))


def _start_thread(start: Wrapper, thread: Any) -> Any:
    """Make a thread that a tool starts part of that tool's call."""
    is_plain = type(thread) in (threading.Thread, threading.Timer)  # A subclass is often a server or a pool.
    if is_plain and _is_for_one_request(thread) and thread.ident is None and (execution := enclosing()):
        lent = Block(EMPTY, current_block(execution.block))
        lent.lasts_for, lent.run = execution, None  # The thread may go on to serve other requests.
        variables = {variable: variable.get() for variable in carried}
        work = thread.run

        def run_inside(self: threading.Thread) -> None:
            vars(self).pop("run", None)
            blocks.set_block(lent)
            current_execution.set(execution)
            for variable, value in variables.items():
                variable.set(value)
            work()

        thread.run = MethodType(run_inside, thread)  # Sentry wraps this too, and takes it for a method.
    return start(thread)


# Tasks


def _watch_tasks() -> None:
    """From now on, tell each new task whether a generator or its consumer has started it."""
    if "tasks" not in _installed and _is_first("tasks"):
        hook = partial(_wrap_in, "BaseEventLoop", "create_task", _create_task)
        wrapt.register_post_import_hook(hook, "asyncio.base_events")


def _create_task(create: Wrapper, loop: object, /, *args: Any, **kwargs: Any) -> Any:
    if blocks.may_be_misread():
        if kwargs.get("context") is None:
            copy = copy_context()  # A task factory need not accept the keyword `context`.
            blocks.pin_in(copy)
            return copy.run(create, loop, *args, **kwargs)
        blocks.pin_in(kwargs["context"])
    return create(loop, *args, **kwargs)


blocks.tie_listeners.append(_watch_tasks)


# Processes


def _scope_for_process() -> Scope:
    block, _ = _here()
    return block.scope._replace(approver=block.approver_of_calls)


class _InProcess:
    """Work that is pickled, and runs with the values of the code that made this object."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._scope = _scope_for_process()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        blocks.begin_job(Block(self._scope, ROOT))
        open_runs.clear()  # Only the process that owns a run can count a call in it.
        by_span.clear()
        current_execution.set(None)
        current_run.set(None)
        for variable in carried:
            variable.set(None)
        return self._function(*args, **kwargs)


def _submit_to_process(submit: Wrapper, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    if args and callable(args[0]):
        args = (_InProcess(args[0]), *args[1:])
    return _for_any_request(submit, pool, *args, **kwargs)


def _submit_to_pool(submit: Wrapper, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    has_threads = any(base.__name__ == "ThreadPool" for base in type(pool).__mro__)
    carry = _InThread if has_threads else _InProcess
    if args:
        args = (carry(args[0]), *args[1:])
    elif "func" in kwargs:
        kwargs["func"] = carry(kwargs["func"])
    return submit(pool, *args, **kwargs)


class _Inheritance:
    """An attribute of a `Process`. Unpickling it sets up a child that was spawned and not forked."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (set_up_for_children, self._scope)


def _inherit(_: object, scope: Scope) -> None:
    install()
    blocks.set_block(Block(scope, ROOT))


def _start_process(start: Wrapper, process: Any) -> Any:
    is_plain = type(process).__module__ == "multiprocessing.context"
    is_for_one_request = is_plain and _is_for_one_request(process)
    process._arcaeon = _Inheritance(_scope_for_process() if is_for_one_request else EMPTY)
    try:
        return start(process)
    finally:
        del process._arcaeon
