"""A file is masked alike whether it is read as it is, with line numbers, or as a diff."""

import difflib
import json

import pytest
from helpers import kept

SECRET = "tr0ub4dor-x9"

FILES = {
    "CSV": f"id,user,password\n1,annabel,{SECRET}\n2,bob,s3cond\n",
    "Markdown": f"The users\n\n| user | API key |\n|---|---|\n| annabel | {SECRET} |\n",
    "a name above its value": f"user: annabel\nenv:\n  - name: DB_PASSWORD\n    value: {SECRET}\n",
    "a block": f"user: annabel\nsigning_key: |\n  {SECRET}\n  s3cond\nport: 1\n",
    "several words": f"user: annabel\npassword: correct horse {SECRET}\n",
}
MARGINS = [
    "{:6}\t",
    "{}\t",
    "{:6}→",
    "{}:",
    "{}-",
    "{:3} | ",
    "{:4} │ ",
    "conf/app.yml:{}:",
    "app-1.yml-{}-",
    "./@a/v-1-b.yml:{}:",
    "../a.yml-{}-",
    "^3f2a9c1e (Model 2026-08-25 10:00:00 +0000 {:3}) ",
]


def numbered(text, margin, first=1):
    return "".join(margin.format(n) + line for n, line in enumerate(text.splitlines(True), first))


def assert_masked(text):
    for shown in (kept(text), kept(json.dumps({"stdout": text})), kept(repr({"stdout": text}))):
        assert [part for part in (SECRET, "s3cond", "horse") if part in shown] == []
        assert "annabel" in shown


@pytest.mark.parametrize("margin", MARGINS)
@pytest.mark.parametrize("file", FILES.values(), ids=FILES)
def test_numbered_lines(file, margin):
    assert_masked(numbered(file, margin))
    assert_masked(f"Here is the file:\n{numbered(file, margin, 98)}That is all.")


@pytest.mark.parametrize("file", FILES.values(), ids=FILES)
def test_a_diff(file):
    for before, after in (
        ("", file),
        (file, ""),
        (file, file + "more\n"),
        (file.replace(SECRET, "s3cond-1"), file),
    ):
        lines = difflib.unified_diff(before.splitlines(True), after.splitlines(True), "a/f", "b/f", n=9)
        assert_masked("".join(lines))


def test_a_diff_that_moves_the_column_of_secrets():
    assert_masked(
        f"@@ -1,2 +1,2 @@\n-user,password\n-annabel,s3cond\n+id,user,password\n+1,annabel,{SECRET}\n"
    )


def test_a_secret_that_looks_like_a_margin():
    assert "Xq7" not in kept("a.csv:1:password,user\na.csv-2-Xq7-12-mTz91a,ann")


def test_a_listing_under_a_line_with_a_tab():
    assert_masked("4.0K\tusers.csv\n" + numbered(FILES["several words"], MARGINS[0]))


@pytest.mark.parametrize(
    "text",
    [
        "1|ann|password|2024\n2|bob|google|2023\n3|cy|saml|2022",
        "1\tLogin\tExpired password\topen\n2\tBilling\tRefund request\topen",
        numbered("class Login:\n    password: str | None = None\n    token: Optional[str]\n", MARGINS[0]),
    ],
)
def test_rows_with_ids_and_annotations_stay(text):
    assert kept(text) == text


@pytest.mark.parametrize("margin", MARGINS)
def test_only_the_secret_goes(margin):
    file = "é: 1\nenv:\n  - name: DB_PASSWORD\n    value: {}\n  - name: PORT\n    value: 5432\n"
    assert kept(numbered(file.format(SECRET), margin)) == numbered(file.format("[masked:password]"), margin)
