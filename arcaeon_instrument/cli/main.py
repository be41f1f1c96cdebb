"""`arcaeon-instrument`."""

import os
import sys
from importlib import import_module

import click

from arcaeon_instrument.cli.output import FAILED, complain
from arcaeon_instrument.errors import ArcaeonError

# A command's module is imported only when it runs, so that none waits for another's libraries.
_COMMANDS = {
    "verify": "verify",
    "log": "log",
    "runs": "log",
    "show": "log",
    "pack": "packs",
    "report": "packs",
    "erase": "erase",
    "export": "database",
    "database": "database",
    "run": "run",
    "seal": "seal",
    "prove": "proofs",
    "verify-proof": "proofs",
    "verify-anchor": "proofs",
    "key": "custody",
    "pin": "custody",
    "rotate": "custody",
    "retire": "custody",
    "witness": "witness",
    "serve": "receiver",
    "import": "importing",
    "proxy": "proxy",
    "mcp": "mcp",
    "hook": "hook",
    "reconcile": "reconcile",
    "head": "ledger",
    "append": "ledger",
    "declare-break": "ledger",
    "demo": "demo",
}

_BLOCKS_THE_TOOL = 2  # after any other failure of a hook, the tool would run unrecorded


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"arcaeon_instrument.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = next(
            each
            for each in vars(module).values()
            if isinstance(each, click.Command) and each.name == cmd_name
        )
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="arcaeon-instrument")
def commands() -> None:
    """Read and verify the ledgers in which an agent's tool calls are recorded.

    Exit codes: 0 verified, 1 broken or failed, 3 verified only within a stated scope.
    """


def main() -> None:
    if sys.argv[1:2] != ["hook"]:
        sys.exit(_run())
    code = FAILED
    try:
        code = _run()
    except Exception as error:
        complain(f"{type(error).__name__}: {error}")
    sys.exit(_BLOCKS_THE_TOOL if code else 0)


def _run() -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = commands.main(prog_name="arcaeon-instrument", standalone_mode=False)
        if sys.stdout:  # it may have been closed
            sys.stdout.flush()
        return int(code or 0)
    except click.ClickException as error:
        error.show()
    except click.Abort:
        complain("interrupted")
    except BrokenPipeError:  # the reader has seen enough; Python's own last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ArcaeonError, OSError) as error:
        complain(str(error))
    except MemoryError:
        complain("there is not enough memory for this input; check that it is the right file")
    return FAILED
