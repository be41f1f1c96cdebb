"""The manual's Python runs, its command lines parse, and the output that it shows is real."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from agents import HELLO, add, agent, asks
from helpers import PROJECT, calls, verdict
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter
from witnesses import WitnessProcess

from arcaeon_instrument import LedgerCallbackHandler, Recorder, context, instrument, uninstrument
from arcaeon_instrument._internal.cli.main import commands

PAGES = {page: page.read_text() for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]}
WITNESS_URL = "https://witness.example.com"

# A reader follows these pages step by step. Their tests save every file and run every command.
WALKTHROUGHS = [PROJECT / "docs/tutorial.md", PROJECT / "docs/adapters.md"]
BLOCK = re.compile(
    r"^(?:Save this as `(?P<file>[^`]+)`:\n\n)?```(?P<language>\w*)\n(?P<text>.*?)^```",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    language: str
    text: str
    file: str | None  # This is set if the page tells the reader to save the block.
    lines_before: int


def blocks_of(page):
    text = PAGES[page]
    return [
        Block(found["language"], found["text"], found["file"], text.count("\n", 0, found.start("text")))
        for found in BLOCK.finditer(text)
    ]


def python_snippets(page):
    """Return the Python blocks that are not files. Each is padded so that a traceback has the page's line."""
    snippets = [block for block in blocks_of(page) if block.language == "python" and not block.file]
    return ["\n" * block.lines_before + block.text for block in snippets]


def command_lines(text):
    for block in BLOCK.finditer(text):
        yield from re.findall(r"^(?:\$ )?arcaeon-instrument (.*)", block["text"], re.MULTILINE)
    for line in re.findall(r"`arcaeon-instrument\s([^`]+)`", text):
        yield line if len(line.split()) > 1 else f"{line} --help"  # A sentence may only name a command.


def adding_agent(**options):
    return agent([add], asks(("add", {"a": 1, "b": 2})), **options)


def agent_awaiting_a_decision(config):
    instrument("billing")
    waiting = adding_agent(middleware=[HumanInTheLoopMiddleware({"add": True})], checkpointer=InMemorySaver())
    waiting.invoke(HELLO, config)
    return waiting


def readers_names(source):
    """Return the names that the examples leave to the reader."""
    config = {"configurable": {"thread_id": "chat-1"}}
    return {
        "agent": agent_awaiting_a_decision(config) if "resume=" in source else adding_agent(),
        "request": HELLO,
        "config": config,
        "provider": TracerProvider(shutdown_on_exit=False),
        "alert": print,
    }


def stop(names):
    uninstrument()
    for value in names.values():
        if isinstance(value, TracerProvider | SpanExporter):
            value.shutdown()
    for value in names.values():
        if isinstance(value, Recorder):
            value.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_goes_untested(page):
    blocks = [block for block in blocks_of(page) if block.language == "python"]
    assert len(blocks) == PAGES[page].count("```python")
    assert page in WALKTHROUGHS or not any(block.file for block in blocks)


@pytest.mark.parametrize("page", list(filter(python_snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs(page, recorder, store, tmp_path, monkeypatch):
    blocks = python_snippets(page)
    source = "".join(blocks)
    assert not re.search(r"https?://", source.replace(WITNESS_URL, "")), "a block would use the network"

    # A reader already has a store with a run in it, and a file that their agent wrote.
    with context(subject="customer-812"):
        adding_agent().invoke(HELLO, {"callbacks": [LedgerCallbackHandler(recorder)]})
    recorder.close()
    Path("report.pdf").write_text("a report")

    with ExitStack() as stack:
        if WITNESS_URL in source:
            witness = stack.enter_context(WitnessProcess(tmp_path / "witness"))
            monkeypatch.setenv("ARCAEON_WITNESS_KEY", witness.key)
            blocks = [block.replace(WITNESS_URL, witness.url) for block in blocks]
        names = readers_names(source)
        stack.callback(stop, names)
        before = len(calls(store))
        for block in blocks:
            exec(compile(block, page, "exec"), names)

    assert len(calls(store)) - before == source.count("agent.invoke(") + source.count("recorder.call(")
    assert verdict(store)


def without_changing_parts(output):
    """Replace the times, the ids and the padding of columns, which differ from run to run."""
    output = re.sub(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+Z)?", "TIME", output)
    output = re.sub(r"\b[0-9a-f]{8,}\b", "ID", output)
    return "\n".join(" ".join(line.split()) for line in output.splitlines())


def is_shown(output, shown):
    """Return whether a page shows this output. In the page, `...` stands for any text."""
    parts = without_changing_parts(shown).split("...")
    pattern = ".*".join(map(re.escape, parts))
    return re.fullmatch(pattern, without_changing_parts(output), re.DOTALL) is not None


def run_in_shell(command, previous_exit_code=0):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = f"(exit {previous_exit_code}); {command}"  # This gives `$?` the value that a reader would see.
    return subprocess.run(
        ["sh", "-c", script], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def check_console(block):
    """Run the commands of a console block, and compare their output with the block's."""
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE)
    assert steps
    next_commands = [command for command, _ in steps[1:]] + [None]
    exit_code = 0
    for (command, shown), next_command in zip(steps, next_commands, strict=True):
        done = run_in_shell(command, exit_code)
        exit_code = done.returncode
        assert is_shown(done.stdout, shown), f"`{command}` printed:\n{done.stdout}"
        # A command has to succeed, unless the page shows its exit code. `grep` fails if it counts nothing.
        if next_command != "echo $?" and not command.startswith("grep -c"):
            assert exit_code == 0, command


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.name)
def test_a_walkthrough_prints_what_it_shows(page):
    Path("examples").symlink_to(PROJECT / "examples")
    blocks = blocks_of(page)
    assert any(block.language == "console" for block in blocks)
    for block in blocks:
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "console":
            check_console(block)


def test_the_readme_shows_the_demos_real_output(monkeypatch):
    assert run_in_shell("arcaeon-instrument demo --folder build/tour").returncode == 0
    monkeypatch.chdir("build/tour")
    check_console(blocks_of(PROJECT / "README.md")[0])


def test_other_output_is_not_taken_for_the_shown_one():
    shown = "billing: verified. 15 rows, key 4f9a2f26.\n...\n"
    assert is_shown("billing: verified. 15 rows, key 0badcafe.\nSigned.\n", shown)
    assert not is_shown("billing: verified. 16 rows, key 0badcafe.\nSigned.\n", shown)
    assert not is_shown("A warning.\n", "")


def test_the_guides_adapter_is_under_60_lines():
    blocks = blocks_of(PROJECT / "docs/adapters.md")
    (adapter,) = [block for block in blocks if block.file == "toy_adapter.py"]
    assert len(adapter.text.splitlines()) < 60


def parse(line):
    """Parse a command line without running the command. Raise `UsageError` if it is wrong."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(takewhile(lambda word: word not in ("|", ">", "<", "&&"), lexer))
    for word in words:
        if re.fullmatch(r"(\w+/)?[\w-]+(\.[a-z]+)+", word):  # Some arguments have to be files that exist.
            Path(word).parent.mkdir(exist_ok=True)
            Path(word).touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(click.Command, "invoke", lambda *_: None)
        commands.main(words, standalone_mode=False)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, id=f"{page.name}: {line.partition('#')[0].strip()}")
        for page, text in PAGES.items()
        for line in command_lines(text)
    ],
)
def test_a_command_line_parses(line):
    parse(line)


@pytest.mark.parametrize(
    "line", ["verfy", "verify --trusted keys.txt", "log --status fine", "witness add-key", "serve add-keys a"]
)
def test_a_wrong_command_line_does_not(line):
    with pytest.raises(click.UsageError):
        parse(line)
