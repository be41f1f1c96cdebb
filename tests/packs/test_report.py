import re
from hashlib import sha256
from pathlib import Path

import pytest
from browser import open_page, state_of
from evidence import fill
from helpers import alter_envelope, cli, content_of, record
from playwright.sync_api import expect

pytestmark = pytest.mark.extended


@pytest.fixture
def page(store, monkeypatch):
    fill(store, monkeypatch)
    assert cli("report", "--out", "report.html").returncode == 0
    with open_page() as page:
        yield page


def test_filtering_and_opening_a_call_by_keyboard(page):
    assert state_of(page) == "good"
    expect(page.locator("#headline")).to_have_text("These 10 calls match their signed record.")
    expect(page.locator("#findings")).to_contain_text("2 calls denied by the policy")
    page.get_by_label("Subject").select_option("x")
    expect(page.locator("#calls tr")).to_have_count(6)
    page.get_by_label("Search").fill("ONERROR")
    expect(page.locator("#calls tr")).to_have_count(2)
    page.locator("#calls button").first.focus()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(
        "</script><img src=x onerror=alert(1)>{{script}}\\u202e"
    )
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#calls tr")).to_have_count(10)


@pytest.mark.parametrize(
    ("place", "said"),
    [
        (rb'note\\":\\"(f)irst', "content of row"),
        (rb'\\"status\\": \\"(o)k', "not the ones in its checkpoint"),
        ("— \\S+ .{40}(.)".encode(), "signature"),
        (rb'"hashes":\["(.)', "not the ones in its checkpoint"),
    ],
)
def test_one_changed_byte_turns_it_red_even_if_the_pages_own_digest_is_mended(page, place, said):
    html = Path("report.html").read_bytes()
    at = re.search(place, html).start(1)
    html = html[:at] + (b"B" if html[at : at + 1] == b"A" else b"A") + html[at + 1 :]
    digest, data = re.search(rb'data-sha256="(\w+)">(.*?)</script>', html, re.DOTALL).groups()
    Path("report.html").write_bytes(html.replace(digest, sha256(data).hexdigest().encode()))
    assert state_of(page) == "bad"
    expect(page.locator("#statements")).to_contain_text(said)


def test_a_changed_label_or_a_broken_store_is_red_and_absent_content_is_not_green(page, store):
    Path("report.html").write_bytes(Path("report.html").read_bytes().replace(b'"made":"2', b'"made":"1'))
    assert state_of(page) == "bad"
    alter_envelope(store, b"first", b"other")
    assert (cli("report", "--out", "report.html").returncode, state_of(page)) == (1, "bad")
    content_of(store).unlink()
    cli("report", "--out", "report.html")
    assert state_of(page) == "doubt"


def test_content_that_cannot_be_decrypted_is_not_called_absent(page, store):
    (store / "private" / "content.key").unlink()
    cli("report", "--out", "report.html")
    assert state_of(page) == "doubt"
    expect(page.locator("#statements")).to_contain_text("is encrypted, and was not checked")
    expect(page.locator("#statements")).not_to_contain_text("absent")
    expect(page.locator("#findings")).not_to_contain_text("missing")


def test_witnessed_and_unwitnessed_stretches(page, store, witness, namespace):
    record(store, 3, namespace)
    cli("pin", "--namespace", namespace, "--witness", witness.url)
    record(store, 2, namespace)
    Path("keys").write_text(cli("key", "--witness", witness.url).stdout)
    done = cli("report", "--namespace", namespace, "--trust", "keys", "--out", "report.html")
    assert (done.returncode, state_of(page)) == (3, "doubt")
    expect(page.locator("#statements")).to_contain_text("A witness cosigned 3 of them")
    assert [page.locator(f".track > .{kind}").get_attribute("title") for kind in ("good", "unwitnessed")] == [
        "3 calls",
        "2 calls",
    ]


def test_the_trust_file_of_another_store_turns_it_red(page):
    assert cli("report", "--trust", "keys", "--out", "report.html").returncode == 0
    assert state_of(page) == "good"
    record("other")
    Path("keys").write_text(cli("key", "--store", "other").stdout)
    assert cli("report", "--trust", "keys", "--out", "report.html").returncode == 1
    assert state_of(page) == "bad"
    expect(page.locator("#statements")).to_contain_text("billing is not signed by a key in the trust file")
