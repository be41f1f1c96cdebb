"""The report says what `log --full` says, and hides or cuts nothing without a word."""

import json
import re
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from browser import open_chromium, open_firefox, open_page, state_of
from days import earlier
from helpers import PROJECT, cli, command, eventually
from opentelemetry.sdk.trace import TracerProvider
from playwright.sync_api import expect

from arcaeon_instrument import DeniedError, LedgerSpanProcessor, Outcome, Recorder, attach, context

LONG_TOOL = "mcp__accounting_system__create_and_send_international_payment_instruction"
POLICY = 'version = "9"\n[[allow]]\nprincipals = "*"\ntools = "*"\n[[deny]]\nprincipals = "*"\ntools = "wipe"'


def approved_on_the_next_day(recorder):
    """Records a refund that is proposed yesterday, and edited into a credit and carried out today."""
    with context(subject="customer-9"):
        with earlier(1):
            proposal = recorder.call("refund", {"cents": 900}, via="test")
            proposal.pause()
        recorder.decide(proposal, "edited", tool="credit", arguments={"cents": 90}, approver="night-shift")
        with recorder.call("credit", {"cents": 90}, via="test", resumes=proposal.paused) as call:
            call.result = "credited"


def named_late(recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    with provider.get_tracer("test").start_as_current_span("request") as root:
        with context(attributes={"lane": "web"}):
            recorder.call("identify", {"phone": "555"}, via="test").succeed("known")
        root.set_attributes({"arcaeon.subject": "customer-44", "arcaeon.attributes.ticket": "T-4"})


def some_of_everything(store):
    subprocess.run([sys.executable, PROJECT / "examples" / "spending_limit.py"], check=True)
    Path("policy.toml").write_text(POLICY)
    with Recorder("shop", store=store, policy="policy.toml", agent_version="1.4.2") as recorder:
        approved_on_the_next_day(recorder)
        values = {"on_behalf_of": "clerk-31", "attributes": {"ticket": "T-9"}, "approver": "team-lead"}
        about = {"model": "small-1", "provider": "acme", "host_run_id": "lf-7", "tool_call_id": "call_1"}
        arguments = {"memo": "a long note " * 20, "to": {"iban": 12345678901234567890}, "cents": 4900}
        with recorder.run("payments"), context(subject=["customer-812", "customer-377"], **values):
            with recorder.call(
                LONG_TOOL, arguments, via="test", schema={}, notes={"lane": 2}, **about
            ) as call:
                attach(b"receipt")
                call.result = json.dumps({"text": "Sent.\nIt arrives on Monday.", "fees": [1.5, 2.0]})
                with recorder.call("lookup", {}, via="test", conversation="chat-3") as inner:
                    inner.artifact = [True, None]
            failure = Outcome("error", error="no answer", notes={"error_type": "Timeout", "output": "Retry."})
            recorder.call("charge", {"cents": 1}, via="test").end(failure)
        named_late(recorder)
        with suppress(DeniedError):
            recorder.call("wipe", {}, via="test").start()
        recorder.call("wipe", {"all": True}, via="test").succeed("wiped")
        recorder.call("wait", {}, via="test", remote=True).start()
    assert command("erase", "--subject", "customer-7", "--reason", "asked") == 0


def logged(*filters):
    return [json.loads(line) for line in command("log", "--full", *filters, output=True).splitlines()]


# This sets the page's own filters, opens each listed call, and returns the text of every field.
READ_EVERY_CALL = """(filters) => {
  const form = document.getElementById("filters");
  for (const field of form.querySelectorAll("input, select:not(#order)")) {
    field.value = filters[field.id] ?? "";
  }
  form.dispatchEvent(new Event("input"));
  return [...document.querySelectorAll("#calls button")].map((opener) => {
    opener.click();
    const dialog = document.querySelector("dialog");
    const fields = [...dialog.querySelectorAll("[data-field]")].reverse();
    const read = Object.fromEntries(fields.map((field) => [field.dataset.field, field.innerText]));
    read.status = dialog.querySelector(".badge").innerText;
    dialog.close();
    return read;
  });
}"""


def leaves(value):
    """Yields each name and each plain value inside a value, as a reader should see it."""
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from leaves(member)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)


def assert_shows(shown, call):
    fields = {key: value for key, value in call.items() if key != "subject"}  # It is the first of `subjects`.
    for outer in ("authority", "policy", "decision"):
        fields |= {f"{outer}.{key}": value for key, value in (fields.pop(outer) or {}).items()}
    fields.pop("authority.agent_version", None)  # It has a field of its own too.
    fields = {key: value for key, value in fields.items() if value is not None and value != []}
    assert shown.keys() - {"decision.proposed_tool"} == fields.keys()
    for key, value in fields.items():
        if key in ("started", "ended", "decision.at"):
            assert shown[key] == value.replace("T", " ").replace("Z", " UTC")
        elif key == "duration_us":
            amount, unit = shown[key].split()
            assert float(amount) == pytest.approx(value / {"ms": 1e3, "s": 1e6}[unit], abs=0.51)
        elif key == "status":
            assert shown[key] == value.replace("_", " ")
        elif key == "subjects" and call["content"] == "erased":
            assert shown[key] == f"pseudonym {value[0][:12]}"
        else:
            assert [each for each in leaves(value) if each not in shown[key]] == [], key


def assert_lists(browser, filters, calls):
    shown = browser.run(READ_EVERY_CALL, filters)
    assert calls and [each["call"] for each in shown] == [call["call"] for call in calls]
    for each, call in zip(shown, calls, strict=True):
        assert_shows(each, call)


def open_report(browser, *filters):
    assert command("report", "--out", "report.html", *filters) == 0
    browser.open("report.html")
    state = "() => document.getElementById('verdict').dataset.state"
    eventually(lambda: browser.run(state) != "checking")
    assert browser.run(state) == "good"


@pytest.mark.extended
@pytest.mark.parametrize("opened", [open_chromium, open_firefox])
def test_every_field_is_as_in_the_log_under_each_filter(store, opened):
    some_of_everything(store)
    (payment,) = logged("--tool", LONG_TOOL)
    of_the_command = {
        "namespace": "shop",
        "subject": "customer-812",
        "run": payment["run"],
        "tool": "credit",
        "status": "ok",
        "principal": "agent://billing",
        "conversation": "chat-500",
        "text": "refunded",
        "on-behalf-of": "clerk-31",
        "attribute": "ticket=T-9",
        "approver": "duty-manager",
        "agent-version": "1.*",
        "capability-version": "9",
        "schema-hash": "*",
        "model": "small-1",
        "provider": "acme",
        "host-run-id": "lf-7",
        "on": "yesterday",
        "since": "today",
        "until": "yesterday",
    }
    of_the_page = {"namespace": "billing", "tool": "refund", "status": "paused", "subject": "customer-377"}
    with opened() as browser:
        for name, value in of_the_command.items():
            open_report(browser, f"--{name}", value)
            assert_lists(browser, {}, logged(f"--{name}", value))
        open_report(browser)
        assert_lists(browser, {}, logged())
        for name, value in of_the_page.items():
            assert_lists(browser, {name: value}, logged(f"--{name}", value))
        assert_lists(browser, {"day": payment["started"][:10]}, logged("--on", "today"))
        assert_lists(browser, {"text": "customer-812"}, logged("--subject", "customer-812"))
        assert_lists(browser, {"text": "cents=4900"}, [payment])
        assert_lists(browser, {"finding": "failed"}, logged("--status", "error"))
        violation = {"finding": "against the policy, and not stopped by it"}
        assert_lists(browser, violation, logged("--tool", "wipe", "--status", "ok"))


@pytest.fixture
def page():
    with open_page() as page:
        yield page


def show(page, *filters):
    assert command("report", "--out", "report.html", *filters) == 0
    assert state_of(page) == "good"


@pytest.mark.extended
def test_a_filter_keeps_the_human_decision(store, page):
    some_of_everything(store)
    show(page, "--status", "ok", "--namespace", "billing")
    expect(page.locator("#calls tr")).to_have_count(1)
    expect(page.locator("#calls")).to_contain_text("edited by duty-manager, from amount=500 to amount=50")
    expect(page.locator("#totals > div", has_text="Human decisions")).to_contain_text("1")
    page.get_by_role("button", name="1 call outside the filters").click()
    expect(page.locator("#calls .badge")).to_have_text("paused")


def verdicts_on(pack):
    Path("keys").write_text(command("key", output=True))
    alone = subprocess.run([sys.executable, PROJECT / "arcaeon_instrument" / "verify_proof.py", pack])
    return command("verify-proof", pack, "--trust", "keys", "--complete"), alone.returncode


def with_evidence_changed(change):
    """Returns a copy of `pack.zip` from a forger who also mends the page, by claiming another release's."""
    with zipfile.ZipFile("pack.zip") as pack, zipfile.ZipFile("changed.zip", "w") as changed:
        for name in pack.namelist():
            data = pack.read(name)
            if name == "evidence.json":
                evidence = json.loads(data) | {"page": "another"}
                change(evidence)
                data = json.dumps(evidence)
            changed.writestr(name, data)
    return "changed.zip"


def test_a_complete_pack_of_one_day_has_the_decision_from_another(recorder):
    approved_on_the_next_day(recorder)
    for day in ("yesterday", "today"):
        assert command("pack", "--complete", "--subject", "customer-9", "--on", day, "--out", "pack.zip") == 0
        assert verdicts_on("pack.zip") == (0, 0)
        assert b"night-shift" in zipfile.ZipFile("pack.zip").read("report.html")

    (credit,) = logged("--tool", "credit")
    hidden = with_evidence_changed(lambda evidence: evidence["linked"].append(f"billing {credit['call']}"))
    assert verdicts_on(hidden) == (1, 1)
    assert verdicts_on(with_evidence_changed(lambda evidence: evidence["linked"].clear())) == (1, 1)


def test_an_erased_id_is_not_repeated(recorder):
    approved_on_the_next_day(recorder)
    assert command("erase", "--subject", "customer-9", "--reason", "asked") == 0
    assert command("report", "--subject", "customer-9", "--out", "report.html") == 0
    assert b"customer-9" not in Path("report.html").read_bytes()

    def naming_it(*options):
        done = cli("pack", "--subject", "customer-9", "--out", "pack.zip", *options)
        with zipfile.ZipFile("pack.zip") as pack:
            return [name for name in pack.namelist() if b"customer-9" in pack.read(name)], done.stderr

    assert naming_it() == ([], "")
    files, said = naming_it("--complete")
    assert files == ["evidence.json"] and "names an erased subject" in said
    assert verdicts_on("pack.zip") == (0, 0)


@pytest.mark.extended
def test_a_long_report_leaves_nothing_out_of_reach(store, page):
    with Recorder("shop", store=store, durability="os") as recorder:
        for number in range(2050):
            with context(subject=f"customer-{number:04}", namespace=f"tenant-{number % 14:02}"):
                recorder.call("charge", {"number": number}, via="test").fail("declined")
    show(page)
    expect(page.locator("#subject option")).to_have_count(2051)
    page.get_by_text("And 2 more ledgers").click()
    expect(page.locator("#timeline")).to_contain_text("Ledger tenant-13")
    page.get_by_role("button", name="2,050 calls failed").click()
    page.get_by_role("button", name="Last").click()
    expect(page.locator("#shown")).to_contain_text("2,001 to 2,050 of 2,050 calls")
    expect(page.locator("#calls tr").last).to_contain_text("number=2049")
    page.get_by_label("Order").select_option("newest")
    expect(page.locator("#calls tr").first).to_contain_text("number=2049")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("#printed")).to_contain_text("Only the first 2,000 calls are printed")


@pytest.mark.extended
def test_a_changed_call_does_not_look_sound(store, page):
    some_of_everything(store)
    show(page)
    report = Path("report.html")
    report.write_bytes(report.read_bytes().replace(b"night-shift", b"night-shaft", 1))
    assert state_of(page) == "bad"
    # The decision was changed, so both the proposal and the call that carried it out now read falsely.
    expect(page.locator("#calls .badge", has_text="changed")).to_have_count(2)
    page.get_by_role("button", name="Open that call").click()
    expect(page.locator("dialog .badge")).to_have_text("changed")
    expect(page.locator("dialog")).to_contain_text(re.compile(r"shop row \d+: its content has been changed"))


@pytest.mark.extended
def test_on_paper_and_on_a_phone(store, page):
    some_of_everything(store)
    (payment,) = logged("--tool", LONG_TOOL)
    show(page)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#calls button", has_text=LONG_TOOL).click()
    assert page.locator("dialog").evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")
    assert "text: Sent.\nIt arrives on Monday." in page.locator("dialog").inner_text()

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    expect(page.locator("dialog")).to_be_hidden()
    printed = page.locator("main").inner_text()
    wanted = ["cents: 4900", "12345678901234567890", "payments", payment["run"], payment["call"]]
    assert [each for each in wanted if each not in printed] == []


@pytest.mark.extended
def test_tenants_are_told_apart_and_a_lane_lasts_until_its_last_call_ends(store, page):
    for namespace in ("acme-europe", "acme-america"):
        with Recorder(namespace, store=store) as recorder:
            slow = recorder.call("slow", {}, via="test", remote=True).start()
            recorder.call("quick", {}, via="test").succeed("done")
            slow.end(Outcome("ok", duration_ns=3600 * 10**9))
    show(page)
    expect(page.locator("#calls tr", has_text="acme-europe")).to_have_count(2)
    page.set_viewport_size({"width": 360, "height": 700})
    for lane in page.locator(".lane.ledger").all():
        assert lane.locator("> span").evaluate("label => label.scrollWidth <= label.clientWidth")
        assert lane.locator("i").evaluate("bar => parseFloat(bar.style.width)") > 90
    expect(page.locator(".lane.ledger")).to_have_count(2)
