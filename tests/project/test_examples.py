"""The programs and links that the documentation shows."""

import re
import subprocess
import sys

import pytest
from helpers import PROJECT, only_call, verdict

import arcaeon_instrument

PAGES = [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md"), *PROJECT.glob("integrations/*/*.md")]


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
    assert (only_call(store)["status"], only_call(store)["subject"]) == ("ok", "customer-812") and verdict(
        store
    )


def test_every_link_leads_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        file, _, section = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page, link)
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
                page,
                link,
            )


def test_every_public_name_imports_and_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for name in arcaeon_instrument.__all__:
        assert getattr(arcaeon_instrument, name) and name in manual, name
