"""Carrying a request's values into the threads and processes that work for it.

Python gives a pool's worker no context, or that of whichever request happened to start the worker. So the
methods that take work are wrapped, and each piece of work runs with the values of the code that submitted
it. Only this package's own state is carried, and no other library's context variable is touched.

An application's own worker has the same problem if a request starts it. So queues are wrapped too, and a
worker that takes from one keeps only the values that all the requests which fill it have in common.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial, wraps
from itertools import dropwhile
from traceback import walk_stack
from types import FrameType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.recording import blocks
from arcaeon_instrument._internal.recording.blocks import (
    ROOT,
    Block,
    Handover,
    current_block,
    current_scope,
    untied,
)
from arcaeon_instrument._internal.recording.execution import by_span, current_execution, enclosing
from arcaeon_instrument._internal.recording.runs import Run, current_run, innermost_run, open_runs
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope

if TYPE_CHECKING:
    from concurrent.futures import Future

Wrapper = Callable[..., Any]

carried: list[ContextVar[Any]] = []  # An adapter adds the variables that a pool's threads need too.
set_up_for_children: object = None  # Unpickling this makes a spawned process record as this one does.

_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")  # The others go through these.
_PLAIN_THREADS = (threading.Thread, threading.Timer)  # A subclass is often a server or a pool.
_INHERITS_DAEMON = "_arcaeon_inherits_daemon"
_installed: dict[str, object] = {}
_starting_worker = threading.local()


def install() -> None:
    """Wrap the standard library's pools, now or when they are imported. This imports none of them."""
    if "pools" in _installed or not _is_first("pools"):
        return
    _wrap(threading.Thread, "start", _start_thread)
    _watch_daemons()
    _when_imported(_watch_async_gets, "asyncio.queues")
    for module, name, methods, wrapper in (
        ("concurrent.futures.thread", "ThreadPoolExecutor", ["submit"], _submit_to_thread),
        ("concurrent.futures.process", "ProcessPoolExecutor", ["submit"], _submit_to_process),
        ("multiprocessing.pool", "Pool", _POOL_METHODS, _submit_to_pool),
        ("multiprocessing.process", "BaseProcess", ["start"], _start_process),
        ("queue", "Queue", ["put"], _put),
        ("queue", "Queue", ["get"], _get),
        ("asyncio.queues", "Queue", ["put_nowait"], _put),  # `put` and `get` go through these two.
        ("asyncio.queues", "Queue", ["get_nowait"], _get),
        ("multiprocessing.queues", "Queue", ["get"], _get_from_process),
        ("multiprocessing.queues", "SimpleQueue", ["get"], _get_from_process),
        ("asyncio.selector_events", "_SelectorSocketTransport", ["pause_reading"], _pause_reading),
        ("asyncio.selector_events", "_SelectorSocketTransport", ["resume_reading"], _resume_reading),
    ):
        for method in methods:
            _when_imported(partial(_wrap_in, name, method, wrapper), module)


def never_install() -> None:
    """Say that this process runs no tool, so that it is spared the wrappers and the time to import wrapt."""
    _is_first("pools")


def _when_imported(hook: Callable[[ModuleType], object], module: str) -> None:
    with forks.postponed():
        from wrapt import register_post_import_hook
    register_post_import_hook(hook, module)


def _is_first(step: str) -> bool:
    token = object()
    return _installed.setdefault(step, token) is token


def _wrap_in(name: str, method: str, wrapper: Wrapper, module: ModuleType) -> None:
    # Another release may lack the class, and gevent puts a compiled one in the place of `queue.Queue`.
    with suppress(AttributeError, TypeError):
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
        self._values |= {_taken_from: (), _put_in: None, blocks.pending_change: None}
        self._values.update((variable, variable.get()) for variable in carried)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tokens = [variable.set(value) for variable, value in self._values.items()]
        try:
            return self._handover.run(partial(self._function, *args, **kwargs))
        finally:
            for token in tokens:
                token.var.reset(token)


def _submit_to_thread(submit: Wrapper, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    queue = None
    if args and callable(args[0]):
        queue = _queue_read_by(args[0])
        # From Python 3.14, a subclass sends its work to other interpreters, and so has to pickle it.
        is_pickled = any(base.__name__ == "InterpreterPoolExecutor" for base in type(pool).__mro__)
        args = args if is_pickled else (_InThread(args[0]), *args[1:])
    future = _for_any_request(submit, pool, *args, **kwargs)
    if queue is not None and any(current_scope()):
        _Take(queue, sys._getframe(1)).wait_for(future)
    return future


def _queue_read_by(function: Any) -> object:
    """Return the queue if this work is its `get`, as in `asyncio.to_thread(jobs.get)`."""
    from queue import Queue  # The pool's own module has imported this.

    while type(function) is partial:
        is_in_context = type(getattr(function.func, "__self__", None)) is Context and function.args
        function = function.args[0] if is_in_context else function.func
    if (
        type(function) is MethodType
        and isinstance(function.__self__, Queue)
        and function == function.__self__.get
    ):
        return function.__self__
    return None


def _for_any_request(submit: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Submit work. A worker that the pool starts for it will serve other requests too."""
    _starting_worker.is_shared = True
    try:
        return submit(*args, **kwargs)
    finally:
        _starting_worker.is_shared = False


def _is_for_one_request(worker: Any) -> bool:
    """Say whether a new thread or process works for its starter. One that serves a queue is a daemon."""
    is_meant_as_daemon = worker.daemon and _INHERITS_DAEMON not in vars(worker)
    return not (is_meant_as_daemon or getattr(_starting_worker, "is_shared", False))


def _watch_daemons() -> None:
    """Mark each thread that is a daemon only because its maker is one, as a web server's threads are."""
    flag = inspect.getattr_static(threading.Thread, "daemon")

    def make(init: Wrapper, thread: Any, /, *args: Any, **kwargs: Any) -> None:
        init(thread, *args, **kwargs)
        if kwargs.get("daemon") is None and type(thread) in _PLAIN_THREADS and thread.daemon:
            vars(thread)[_INHERITS_DAEMON] = True

    def set_flag(thread: Any, value: bool) -> None:
        flag.fset(thread, value)
        vars(thread).pop(_INHERITS_DAEMON, None)

    _wrap(threading.Thread, "__init__", make)
    threading.Thread.daemon = flag.setter(set_flag)


def _start_thread(start: Wrapper, thread: Any) -> Any:
    """Make a thread that a tool starts part of that tool's call."""
    if blocks.may_be_misread():
        target = getattr(thread, "_target", None)
        copy = getattr(target.func if isinstance(target, partial) else target, "__self__", None)
        if isinstance(copy, Context):
            blocks.pin_in(copy)
    is_plain = type(thread) in _PLAIN_THREADS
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


def _watch_copies() -> None:
    """From now on, note in each copy of the context whether a generator or its reader has made it."""
    if "copies" not in _installed and _is_first("copies"):
        for module, name in (("asyncio.base_events", "BaseEventLoop"), ("uvloop", "Loop")):
            for method in ("create_task", "call_soon_threadsafe"):
                _when_imported(partial(_wrap_in, name, method, _schedule), module)
        _when_imported(_wrap_run_sync, "anyio.to_thread")


def _schedule(schedule: Wrapper, loop: object, /, *args: Any, **kwargs: Any) -> Any:
    if blocks.may_be_misread():
        if kwargs.get("context") is None:
            copy = copy_context()  # A task factory need not accept the keyword `context`.
            blocks.pin_in(copy)
            return copy.run(schedule, loop, *args, **kwargs)
        if schedule.__name__ == "create_task":  # The context that a callback is given is seldom a new copy.
            blocks.pin_in(kwargs["context"])
    return schedule(loop, *args, **kwargs)


def _wrap_run_sync(module: Any) -> None:
    """AnyIO has threads of its own, in which Starlette and FastAPI run all blocking code."""
    original = module.run_sync

    @wraps(original)
    async def run_sync(*args: Any, **kwargs: Any) -> Any:
        token = blocks.set_block(untied(blocks.entered_block()))
        try:
            return await original(*args, **kwargs)
        finally:
            blocks.reset_block(token)

    module.run_sync = run_sync


blocks.tie_listeners.append(_watch_copies)


def _pause_reading(pause: Wrapper, transport: object) -> Any:
    vars(transport)["_arcaeon"] = untied(blocks.entered_block())
    return pause(transport)


def _resume_reading(resume: Wrapper, transport: object) -> Any:
    """Give a connection back the values that it had when it paused.

    asyncio goes on reading in the context of the code that resumes it. That is a request which reads a large
    body, and every later request on the connection would inherit its values.
    """
    token = blocks.set_block(vars(transport).pop("_arcaeon", ROOT))
    try:
        return resume(transport)
    finally:
        blocks.reset_block(token)


# Queues


class _Producers:
    """The requests that have put items in one queue."""

    __slots__ = ("_borrowers", "_first", "differing", "has_worker")

    def __init__(self) -> None:
        self._first: dict[None, Scope] = {}  # Threads may add at once, and `setdefault` needs no lock.
        self.differing: set[str] = set()  # These are the names of the values that they do not all share.
        self.has_worker = False  # Some code has kept one item and come for another, which no borrower does.
        self._borrowers: list[Scope] = []  # These are the first two requests that took and then gave back.

    def add(self, scope: Scope) -> None:
        first = self._first.setdefault(None, scope)
        if first != scope:
            self.differing.update(_fields_that_differ(first, scope))

    def add_borrower(self, scope: Scope) -> None:
        if len(self._borrowers) < 2 and scope not in self._borrowers:
            self._borrowers.append(scope)

    def is_pool_for(self, scope: Scope) -> bool:
        """Say whether another request has borrowed from the queue. A worker also gives back, to try again."""
        return not self.has_worker and any(each != scope for each in self._borrowers)

    def began_with(self, scope: Scope) -> bool:
        return self._first.get(None) == scope

    def shared_part(self, scope: Scope) -> Scope:
        """Return the values of `scope` that every producer had too."""
        first = self._first.get(None, scope)
        differing = self.differing.union(_fields_that_differ(first, scope))
        return scope._replace(**dict.fromkeys(differing))


def _fields_that_differ(one: Scope, other: Scope) -> list[str]:
    return [name for name, own, theirs in zip(Scope._fields, one, other, strict=True) if own != theirs]


# This has the current code's newest take from each of its last few queues.
_taken_from: ContextVar[tuple["_Take", ...]] = ContextVar("arcaeon_taken_from", default=())
# This has the queue that the current code has last put a new item in, and the place of that code.
_put_in: ContextVar[tuple[_Producers, tuple[int, int]] | None] = ContextVar("arcaeon_put_in", default=None)
_PLUMBING = frozenset({"asyncio", "queue", "arcaeon_instrument"})
_STARTERS = frozenset({"threading", "multiprocessing", "concurrent"})
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Take:
    """One wait for an item of a queue. Once the item is there, the taker's values may have to change.

    `asyncio.wait` and `wait_for` wait in a task of their own, which cannot change the taker's context. So
    the change is made when the taker next asks for its values.
    """

    def __init__(self, queue: object, caller: FrameType) -> None:
        self.producers, block = _producers_of(queue), current_block()
        self.has_item: bool = False
        self._is_given_back: bool = False
        self._place: tuple[int, int] = blocks.place()
        self._scope = block.scope
        self._helpers = _helpers_below_start(caller)
        last = _last_take_from(self.producers)
        if last and last._place == self._place and last.has_item and not last._is_given_back:
            self.producers.has_worker = True
        self._is_worker = block.disowned is not None
        # Code that uses a bounded queue as a semaphore puts an item in before each take.
        self._is_release: bool = (
            last._is_release and last._is_given_back
            if last
            else _put_in.get() == (self.producers, self._place)
        )
        _taken_from.set((self, *[each for each in _taken_from.get() if each is not last][:7]))
        blocks.pending_change.set(self)

    def wait_for(self, future: "Future[Any]") -> None:
        """Note the item when a pool's thread has got it."""

        def note(_: object) -> None:
            self.has_item = not (future.cancelled() or future.exception())

        future.add_done_callback(note)

    def give_back(self) -> None:
        self._is_given_back = True
        if not self._is_worker:
            self.producers.add_borrower(self._scope)

    def __call__(self) -> None:
        if self.has_item:
            blocks.pending_change.set(None)
            if self._helpers is not None:
                _serve_others(self._values_to_keep, self._place)

    def _values_to_keep(self, inherited: Scope) -> Scope:
        producers = self.producers
        if not self._is_worker and (self._is_release or producers.is_pool_for(self._scope)):
            return inherited
        # A helper function may also borrow a connection, or wait for a person's answer to this request.
        if self._helpers and not producers.differing:
            return inherited
        if self._helpers and enclosing() and not producers.began_with(inherited):
            return inherited
        return producers.shared_part(inherited)


def _producers_of(queue: object) -> _Producers:
    producers: _Producers = vars(queue).get("_arcaeon") or vars(queue).setdefault("_arcaeon", _Producers())
    return producers


def _last_take_from(producers: _Producers) -> _Take | None:
    return next((each for each in _taken_from.get() if each.producers is producers), None)


def _put(put: Wrapper, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    if any(scope := current_scope()):
        producers = _producers_of(queue)
        if take := _last_take_from(producers):  # Giving back a borrowed connection submits no work.
            take.give_back()
        else:
            producers.add(scope)
            _put_in.set((producers, blocks.place()))
    return put(queue, *args, **kwargs)


def _watch_async_gets(module: ModuleType) -> None:
    """Note who asks for an item, before it is known in which task the wait will be."""
    from wrapt import wrap_function_wrapper  # Its wrapper is still a coroutine function to `inspect`.

    def before_get(get: Wrapper, queue: object, args: Any, kwargs: Any) -> Any:
        if any(current_scope()):
            _Take(queue, sys._getframe(1))
        return get(*args, **kwargs)

    wrap_function_wrapper(module, "Queue.get", before_get)


def _get(get: Wrapper, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    item = get(queue, *args, **kwargs)
    if any(current_scope()):
        take = blocks.pending_change.get()
        if not (isinstance(take, _Take) and take.producers is _producers_of(queue)):
            take = _Take(queue, sys._getframe(1))
        take.has_item = True
        take()
    return item


def _get_from_process(get: Wrapper, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    item = get(queue, *args, **kwargs)
    # Nothing shows which request an item from another process is for.
    if _helpers_below_start(sys._getframe(1), frozenset({"multiprocessing"})) == 0:
        _serve_others(lambda _: EMPTY, blocks.place())
    return item


def _helpers_below_start(caller: FrameType, starters: frozenset[str] = _STARTERS | {"asyncio"}) -> int | None:
    """Count the functions between the caller and the one that this task, thread or process was started with.

    A worker's loop is in that function or in a helper of the same author. So return None if a library's code
    lies between them, as a pool of connections does, or if no package of `starters` started the function.
    """
    frames = (frame for frame, _ in walk_stack(caller))
    author, count = None, 0
    for frame in dropwhile(lambda each: _package_of(each) in _PLUMBING, frames):
        if frame.f_globals.get("__package__") == __package__:  # `@context(...)` adds such frames.
            continue
        if author is None:
            author, is_async = _author_of(frame), frame.f_code.co_flags & _ASYNC
        elif is_async and not frame.f_code.co_flags & _ASYNC:
            return count if "asyncio" in starters else None
        elif _package_of(frame) in _STARTERS:
            return count if _package_of(frame) in starters else None
        elif _author_of(frame) != author:
            return None
        else:
            count, is_async = count + 1, frame.f_code.co_flags & _ASYNC
    return count if author is not None and is_async and "asyncio" in starters else None


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _author_of(frame: FrameType) -> str:
    """Name an installed package. All of the application's other modules count as one."""
    return _package_of(frame) if "-packages" in frame.f_code.co_filename else ""


def _serve_others(values_to_keep: Callable[[Scope], Scope], worker: tuple[int, int]) -> None:
    if blocks.keep_only_shared(values_to_keep, worker):
        _leave_call_and_run()
        with suppress(UserWarning):  # If warnings are errors, the item that was just taken must not be lost.
            blocks.warn_once(
                "A task, thread or process that was started inside context() takes work from a queue that "
                "may serve several requests. So its calls no longer get the values of the request that "
                "started it. Put the values in each item, and use context() for each item."
            )


def _leave_call_and_run() -> None:
    current_execution.set(None)
    current_run.set(None)
    for variable in carried:
        variable.set(None)


# Processes


def _scope_for_process() -> Scope:
    block, _ = _here()
    return block.scope._replace(approver=block.approver_of_calls)


class _InProcess:
    """Work that is pickled, and runs with the values of `scope`."""

    def __init__(self, function: Callable[..., Any], scope: Scope) -> None:
        self._function = function
        self._scope = scope

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = blocks.set_block(Block(self._scope, ROOT))
        try:
            return self._function(*args, **kwargs)
        finally:
            blocks.reset_block(token)


def _in_process(function: Callable[..., Any]) -> Callable[..., Any]:
    """Work without values is sent as it is, so that its worker need not import this package."""
    scope = _scope_for_process()
    return _InProcess(function, scope) if any(scope) else function


def _submit_to_process(submit: Wrapper, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    if args and callable(args[0]):
        args = (_in_process(args[0]), *args[1:])
    return _for_any_request(submit, pool, *args, **kwargs)


def _submit_to_pool(submit: Wrapper, pool: object, /, *args: Any, **kwargs: Any) -> Any:
    has_threads = any(base.__name__ == "ThreadPool" for base in type(pool).__mro__)
    carry = _InThread if has_threads else _in_process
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
    scope = _scope_for_process() if is_for_one_request else EMPTY
    if set_up_for_children or any(scope):
        process._arcaeon = _Inheritance(scope)
    _starting_worker.forks_a_worker = not is_for_one_request
    try:
        return start(process)
    finally:
        _starting_worker.forks_a_worker = False
        vars(process).pop("_arcaeon", None)


def _after_fork() -> None:
    """Take a worker out of the request that happened to start it."""
    if getattr(_starting_worker, "forks_a_worker", False):
        _starting_worker.forks_a_worker = _starting_worker.is_shared = False
        blocks.forget_parent()
        open_runs.clear()  # Only the process that owns a run can count a call in it.
        by_span.clear()
        _leave_call_and_run()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
