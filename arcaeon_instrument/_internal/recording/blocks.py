"""Which scope applies to the current code.

Each `context()`, each invocation of an agent and each call has a `Block`, which points to the block around
it. The blocks of invocations and calls are *fixed*: code inside one takes its values from there, and not from
whoever happens to be driving it now. Only a `context()` that is entered inside a fixed block changes them.

A context variable is not enough to find the innermost block. A generator shares its context with its
consumer, and a web server may step it in a new context each time. So a block that a generator enters is tied
to the generator's frame, and applies only while that frame is on the stack.
"""

import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar, Token
from types import FrameType
from typing import Any

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope

_MOST_DEPTH = 500  # A task that starts its own successor would otherwise nest its blocks for ever.
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})
# These packages run a generator up to its `yield` to set up for other code, as `contextlib` does.
_SETTING_UP = frozenset({"_pytest", "pytest_asyncio", "pluggy", "behave", "litestar", "dishka", "strawberry"})


class Block:
    """A stretch of code with its own values. `own` holds those that it sets."""

    pinned: Scope | None = None  # If this is set, the blocks further out add nothing.
    is_fixed = False
    is_invocation = False  # An agent's invocation is resumed as a whole, and a batch of them is not.
    is_strict = False  # Code inside this fixed block can always find it. See `current_block`.
    is_resumed = False
    approver_has_decided = False  # The approver in `own` then belongs to decisions alone.
    example: Any = None  # The start of a call that has exactly this fixed block's values.
    first_call: Any = None  # The scope and the start of a call inside, which may have other values.
    tie: "_Tie | None" = None
    lasts_for: Any = None  # The block stops applying when this execution ends.
    place: tuple[int, int] | None = None  # The thread and task that entered this `context()`.

    def __init__(self, own: Scope, outer: "Block | None", *, run: Any = None) -> None:
        self.own = own
        self.outer = outer
        self.run: Any = run or (outer.run if outer else None)  # The run whose `with` block this is inside.
        self.depth: int = outer.depth + 1 if outer else 0
        self.declared: Scope = outer.declared if outer else EMPTY  # What the host's metadata has said so far.
        self.disowned: Block | None = outer.disowned if outer else None  # See `keep_only_shared`.
        self.forks = forks.depth
        if outer and self.depth > _MOST_DEPTH:
            self.pinned = own.over(outer.scope)._replace(approver=own.approver or outer.approver_of_calls)
            self.outer, self.depth = None, 0

    @property
    def scope(self) -> Scope:
        """The values inside this block. They are not cached, since an outer block may yet be resumed."""
        scope = EMPTY
        block: Block | None = self
        while block:
            if block.pinned is not None:
                return scope.over(block.pinned)
            if block.own is not EMPTY:
                scope = scope.over(block.own)
            block = block.outer
        return scope

    def outward(self) -> Iterator["Block"]:
        block: Block | None = self
        while block:
            yield block
            block = block.outer

    def is_within(self, other: "Block") -> bool:
        block: Block | None = self
        while block and block.depth > other.depth:
            block = block.outer
        return block is other

    def fix(self, declared: Scope = EMPTY) -> "Block":
        """Return the block of an invocation or a call that starts here. `declared` is from its host."""
        if declared is EMPTY:
            block = Block(EMPTY, self)
        else:
            # Hosts pass their metadata down. A repeated value must not undo an inner `context()`.
            block = Block(declared.without(self.declared), self)
            block.declared = Scope._make(new or old for new, old in zip(declared, self.declared, strict=True))
        block.is_fixed = True
        return block

    def resume(self, paused: Scope | None) -> None:
        """Continue paused work in this fixed block, with the values that it had then, if they are known.

        The values around the block are those of the request that gave the answer, so few of them are kept.
        """
        self.is_resumed = True
        self.take_approver()
        if paused is not None:
            now = self.scope
            kept = Scope(principal=now.principal, approver=now.approver, agent_version=now.agent_version)
            if not (paused.subjects or paused.pseudonyms):
                kept = kept._replace(subjects=now.subjects)
            self.pinned = paused.over(kept)

    def take_approver(self) -> str | None:
        """Return the approver, for a decision. From now on, other calls are not said to be approved."""
        for block in self.outward():
            if block.own.approver:
                block.approver_has_decided = True
                return block.own.approver
        return self.scope.approver

    @property
    def approver_of_calls(self) -> str | None:
        """The approver of a call that nobody was asked about. In a resumed run, it has none."""
        for block in self.outward():
            if block.own.approver:
                is_for_decisions = block.is_fixed and any(each.is_resumed for each in block.outward())
                return None if is_for_decisions or block.approver_has_decided else block.own.approver
        return self.scope.approver


class DoubtfulBlock(Block):
    """This stands in for a generator's block, when the code may belong to the generator or to its reader."""


ROOT = Block(EMPTY, None)

_entered: ContextVar[Block] = ContextVar("arcaeon_block", default=ROOT)
# Each function returns a fixed block that the current code is inside, by a context of its own.
finders: list[Callable[[], Block | None]] = []
# This is called before the values are read, for a change that another task could not make in this context.
pending_change: ContextVar[Callable[[], None] | None] = ContextVar("arcaeon_pending_change", default=None)
_least_forks = 0  # A pool's worker ignores the blocks from before it was forked.


def current_block(*known: Block | None, ambient: Block | None = None) -> Block:
    """Return the block whose values apply here.

    `known` are fixed blocks that the host says this code belongs to. `ambient` stands in for the current
    context, for something that is being recorded away from where it happened.
    """
    if change := pending_change.get():
        change()
    visible = [] if ambient else [block for find in finders if (block := find())]
    ambient = ambient or entered_block()
    if ambient.lasts_for and ambient.lasts_for.ended_ns:
        ambient = ROOT
    fixed = None
    for block in (*known, *visible):
        if block is None or block.forks < _least_forks:
            continue
        if ambient.disowned and ambient.disowned.is_within(block):
            continue
        if fixed is None or block.is_within(fixed):
            fixed = block
    if fixed is None or ambient.is_within(fixed):
        return ambient
    return fixed if fixed in visible else _with_later_values(fixed, ambient)


def current_scope() -> Scope:
    return current_block().scope


def _with_later_values(fixed: Block, ambient: Block) -> Block:
    """Add the values of each `context()` that has been entered on top of the one in which `fixed` began.

    A host that has only hooks leaves no mark on the context, so this is the only sign that a `context()` was
    entered inside `fixed`. Any other `context()` belongs to another request.
    """
    beginnings = []
    for block in fixed.outward():
        beginnings.append(block)
        if block.is_strict or not block.is_fixed:
            break
    later = EMPTY
    for block in ambient.outward():
        if block in beginnings:
            return fixed if later is EMPTY else _overlay(later, fixed, ambient)
        if block.is_fixed:
            break
        later = later.over(block.own)
    return fixed


def _overlay(later: Scope, fixed: Block, ambient: Block) -> Block:
    if later.approver and not ambient.approver_of_calls:
        later = later._replace(approver=None)
    return Block(later, fixed)


def keep_only_shared(shared_part: Callable[[Scope], Scope], here: tuple[int, int]) -> bool:
    """Reduce the values that the worker at the place `here` inherited. Return False if that changes nothing.

    The values of each `context()` that it entered by itself stay.
    """
    inherited, own = current_block(), EMPTY
    while inherited.outer and inherited.place == here and inherited.forks == forks.depth:
        inherited, own = inherited.outer, own.over(inherited.own)
    scope = inherited.scope
    shared = shared_part(scope)
    if shared == scope:
        return False
    kept = Block(shared._replace(approver=None), ROOT)
    # The host's own context still leads to the starter's run, and still has the starter's metadata.
    kept.disowned, kept.declared = inherited.disowned or inherited, inherited.declared
    block = Block(own, kept)
    block.place = here
    _entered.set(block)
    return True


# Entering and leaving


class _Tie:
    """What ties a block to the generator that entered it."""

    def __init__(self, frame: FrameType, earlier: Block) -> None:
        self.frame: FrameType | None = frame  # This is None once the block has been left.
        self.place = place()
        self.earlier = earlier  # The consumer's block.


class Entered:
    """A block from the moment that it is entered. `caller` is the frame that called `__enter__`."""

    __slots__ = ("_shadowed", "_token", "block")

    def __init__(self, block: Block, caller: FrameType) -> None:
        self.block = block
        if frame := _generator_that_enters(caller):
            block.tie = _Tie(frame, _without_ties(_entered.get()))
            self._shadowed = _by_frame.get(frame)
            _by_frame[frame] = block
            for listener in tie_listeners:
                listener()
        self._token: Token[Block] = _entered.set(block)

    def leave(self) -> bool:
        """Return False if the block was entered in another context, where no later code could see it."""
        tie = self.block.tie
        if tie and tie.frame:
            frame, tie.frame = tie.frame, None
            if self._shadowed:
                _by_frame[frame] = self._shadowed
            else:
                _by_frame.pop(frame, None)
            if _entered.get() is self.block:
                _entered.set(entered_block() if self._shadowed else tie.earlier)
            return True
        try:
            _entered.reset(self._token)
        except ValueError:
            return False
        return True


_by_frame: dict[FrameType, Block] = {}  # The innermost open block of each generator.
tie_listeners: list[Callable[[], None]] = []
# For each pool thread at work: its submitter's value of the variable, and the block that this meant there.
# A `threading.local` would be shared by all greenlets if gevent is patched in later.
_handed: dict[int, tuple[Block, Block]] = {}


def _generator_that_enters(caller: FrameType) -> FrameType | None:
    """Return the frame of the generator whose `with` statement this is, through any context managers."""
    frame: FrameType | None = caller
    while frame:
        driver = frame.f_back
        if frame.f_code.co_name not in _ENTERING:
            if not frame.f_code.co_flags & _GENERATOR:
                return None
            if driver is None:
                return frame
            if driver.f_code.co_name not in _ENTERING:
                package = str(driver.f_globals.get("__name__")).partition(".")[0]
                return None if package in _SETTING_UP else frame
        frame = driver
    return None


def entered_block() -> Block:
    """Return the innermost block whose `with` statement is around the current code."""
    block = _entered.get()
    if not (_by_frame or block.tie or _handed):
        return block
    tied = None
    frame: FrameType | None = sys._getframe(1) if _by_frame else None
    while frame and (tied := _by_frame.get(frame)) is None:
        frame = frame.f_back
    found, meant = _handed.get(threading.get_ident(), (None, None))
    if block is found and meant:
        block = meant
    is_doubtful = False
    while block.tie and block is not tied:
        # Another thread or task has a copy of the context, and nobody saw which side made that copy.
        is_doubtful = is_doubtful or block.tie.place != place()
        block = block.tie.earlier
    if tied:
        return block if block.is_within(tied) else tied
    return DoubtfulBlock(EMPTY, block) if is_doubtful else block


def _without_ties(block: Block) -> Block:
    while block.tie and block.tie.place == place():
        block = block.tie.earlier
    return block


def place() -> tuple[int, int]:
    """Name the current thread and task, which share one context with every generator that they step."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and hasattr(asyncio, "current_task") and asyncio._get_running_loop()
    return threading.get_ident(), id(asyncio.current_task(loop)) if asyncio and loop else 0


def untied(block: Block, run: Any = None) -> Block:
    """Return a block with the same values that another thread or task can be given."""
    return Block(EMPTY, block, run=run) if block.tie or (run and run is not block.run) else block


def set_block(block: Block) -> Token[Block]:
    return _entered.set(block)


def reset_block(token: Token[Block]) -> Block:
    """Undo `set_block`, and return the block that was current until now."""
    block = _entered.get()
    with suppress(ValueError):  # The garbage collector may close a coroutine in any request's context.
        _entered.reset(token)
    return block


def _forget_other_threads() -> None:
    """A forked child gives the ids of its parent's threads to new ones."""
    for thread in _handed.keys() - {threading.get_ident()}:
        del _handed[thread]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def forget_parent() -> None:
    """Drop every block. A fork has left this process inside the request that happened to start it."""
    global _least_forks
    _least_forks = forks.depth
    _by_frame.clear()
    _handed.clear()
    _entered.set(ROOT)


def pin_in(copy: Context) -> None:
    """Make a copy of the current context give the values that the current code has."""
    if copy.get(_entered, ROOT) is _entered.get():
        with suppress(RuntimeError):  # It is not a copy, but the current context itself.
            copy.run(_entered.set, untied(entered_block()))


def may_be_misread() -> bool:
    """Say whether a copy of the current context could give other values than the current code has."""
    return bool(_by_frame or _entered.get().tie)


class Handover:
    """The current block, for work that another thread will do."""

    __slots__ = ("_blocks",)

    def __init__(self, block: Block) -> None:
        self._blocks = (_entered.get(), block)

    def run(self, work: Callable[[], Any]) -> Any:
        """Do the work with the block's values, even if it switches to a copy of its submitter's context."""
        thread = threading.get_ident()
        _handed[thread] = self._blocks
        token = set_block(self._blocks[1])
        try:
            return work()
        finally:
            reset_block(token)
            _handed.pop(thread, None)


_warned: dict[str, object] = {}


def warn_once(message: str) -> None:
    token = object()
    if _warned.setdefault(message, token) is token:
        warnings.warn(message, stacklevel=3)
