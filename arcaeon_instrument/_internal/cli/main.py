"""The `arcaeon-instrument` command: finding a subcommand, and turning errors into messages and exit codes."""

import gc
import os
import sys
from collections import Counter
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import click

from arcaeon_instrument._internal.cli.output import BLOCKS_THE_TOOL, FAILED, complain
from arcaeon_instrument._internal.recording.options import warn_of_unknown_variables
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

# This has the commands as `--help` groups them, each with its module. A module is imported only when one of
# its commands runs, so that no command waits for another's libraries.
_GROUPS = {
    "Start here": {"demo": "demo"},
    "Look at what happened": {
        "log": "search",
        "runs": "search",
        "show": "search",
        "stats": "search",
        "report": "evidence",
        "feed": "search",
    },
    "Check the record": {"verify": "verify", "reconcile": "reconcile"},
    "Hand over evidence": {"key": "signing", "pack": "evidence", "verify-proof": "evidence"},
    "Record from outside the agent": {
        "run": "record",
        "proxy": "serving",
        "hook": "record",
        "serve": "serving",
        "import": "record",
    },
    "Get an outside witness": {"pin": "signing", "witness": "serving"},
    "Look after a store": {
        "doctor": "setup",
        "erase": "retention",
        "hold": "retention",
        "retention": "retention",
        "content-key": "setup",
        "rotate": "signing",
        "retire": "retention",
        "archive": "archive",
        "restore": "archive",
        "export": "archive",
        "database": "setup",
    },
    "Arcaeon's ledger files": dict.fromkeys(("head", "append", "declare-break", "mcp"), "arcaeon"),
    "RunVouch's day seals and proofs": {"seal": "signing", "prove": "evidence", "verify-anchor": "evidence"},
}
_MODULE_OF = {name: module for group in _GROUPS.values() for name, module in group.items()}


def _module_of(command: str) -> ModuleType:
    return import_module(f"arcaeon_instrument._internal.cli.{_MODULE_OF[command]}")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF:
            return None
        command: click.Command = next(  # A later one may be a subcommand with the same name.
            each
            for each in vars(_module_of(cmd_name)).values()
            if isinstance(each, click.Command) and each.name == cmd_name
        )
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            _refuse_repeats(command, click.Context(command, ctx, name, **command.context_settings), rest)
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULE_OF))
        for title, group in _GROUPS.items():
            found = {name: self.get_command(ctx, name) for name in group}
            rows = [(name.ljust(width), each.get_short_help_str(200)) for name, each in found.items() if each]
            with formatter.section(title):
                formatter.write_dl(rows)


def _refuse_repeats(command: click.Command, ctx: click.Context, args: list[str]) -> None:
    """Raises if an option that takes one value is given twice. Click would quietly keep only the last."""
    try:
        _, rest, given = command.make_parser(ctx).parse_args(list(args))
    except click.UsageError:
        return  # The command's own parsing reports this.
    for option, times in Counter(given).items():
        if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            raise click.UsageError(f"{option.opts[0]} takes one value, but was given {times} times", ctx)
    if isinstance(command, click.Group) and rest and (inner := command.get_command(ctx, rest[0])):
        _refuse_repeats(inner, click.Context(inner, ctx, rest[0], **inner.context_settings), rest[1:])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="arcaeon-instrument")
def commands() -> None:
    """Read and verify the ledgers in which an agent's tool calls are recorded.

    Exit codes: 0 verified, 1 broken or failed, 3 verified only within a stated scope.
    """
    warn_of_unknown_variables()


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InvalidInputError(f"this needs an extra: pip install 'arcaeon-instrument[{extra}]'")


def main() -> None:
    # What the imports make is in use until the process ends, so the garbage collector would search it in
    # vain, both now and at exit. That was a sixth of the time of a short command.
    gc.disable()
    if sys.argv[1:] and sys.argv[1] in _MODULE_OF:
        with suppress(Exception):  # `_run` meets the same error, and reports it.
            _module_of(sys.argv[1])
    gc.freeze()
    gc.enable()
    if sys.argv[1:2] != ["hook"]:
        sys.exit(_run())
    code = FAILED
    try:
        code = _run()
    except Exception as error:
        complain(f"{type(error).__name__}: {error}")
    sys.exit(BLOCKS_THE_TOOL if code else 0)


def _run() -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = commands.main(prog_name="arcaeon-instrument", standalone_mode=False)
        if sys.stdout:  # Standard output may have been closed.
            sys.stdout.flush()
        return int(code or 0)
    except click.ClickException as error:
        error.show()
    except click.Abort:
        complain("interrupted")
    except BrokenPipeError:
        # The reader has seen enough. Python flushes once more at exit, and that must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ArcaeonError, OSError) as error:
        complain(str(error))
    except MemoryError:
        complain("there is not enough memory for this input; check that it is the right file")
    return FAILED
