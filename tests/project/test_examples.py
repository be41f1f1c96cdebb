"""The example programs work, the manual's links lead somewhere, and its reference pages are complete."""

import inspect
import re
import subprocess
import sys

import click
import pytest
from helpers import PROJECT, only_call, verdict

import arcaeon_instrument
from arcaeon_instrument import testing
from arcaeon_instrument._internal.cli.main import commands

PAGES = [
    *PROJECT.glob("*.md"),
    *PROJECT.glob("docs/*.md"),
    *PROJECT.glob("integrations/*/*.md"),
    *PROJECT.glob("examples/*/*.md"),
]
API = (PROJECT / "docs/api.md").read_text()


@pytest.mark.parametrize(
    "program",
    [
        "examples/plain_functions.py",
        "integrations/langchain/agent.py",
        "integrations/opentelemetry/pipeline.py",
    ],
)
def test_a_program_records_its_call(store, program):
    subprocess.run([sys.executable, PROJECT / program], check=True, capture_output=True)
    call = only_call(store)
    assert (call["status"], call["subject"]) == ("ok", "customer-812")
    assert verdict(store)


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in links_in(page)]
    assert links
    for page, link in links:
        file, _, section = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page, link)
        if section:
            assert section in anchors_of(target), (page, link)


def test_the_readme_lists_every_page():
    pages = {f"docs/{page.name}" for page in PROJECT.glob("docs/*.md")}
    assert pages <= set(links_in(PROJECT / "README.md"))


@pytest.mark.parametrize("module", [arcaeon_instrument, testing], ids=lambda module: module.__name__)
def test_every_public_name_imports_and_is_in_the_api_reference(module):
    for name in module.__all__:
        assert getattr(module, name), name
        assert f"\n### `{name}`\n" in API or f"\n| `{name}` |" in API, name


def test_the_api_reference_shows_the_real_parameters():
    signatures = re.findall(r"^```text\n([\w.]+)\((.*?)\)(?: -> [^\n]*)?\n```", API, re.MULTILINE | re.DOTALL)
    assert len(signatures) == API.count("```text")
    for name, shown in signatures:
        owner = arcaeon_instrument.Recorder if name.startswith("recorder.") else arcaeon_instrument
        function = getattr(owner, name.removeprefix("recorder."))
        real = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
        assert re.findall(r"(?:^|,)\s*\**(\w+)", shown) == real, name


def test_the_adapter_guide_explains_every_feature_of_the_kit():
    guide = (PROJECT / "docs/adapters.md").read_text()
    for feature in testing.FEATURES:
        assert f"\n| `{feature}` |" in guide, feature


def test_every_command_is_in_the_list_of_commands():
    page = (PROJECT / "docs/commands.md").read_text()
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", page, re.MULTILINE))
    names = commands.list_commands(click.Context(commands))
    assert names
    for name in names:
        assert f"`{name}`" in first_cells, name
