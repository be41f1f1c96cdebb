import asyncio
import json
import pickle
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from agents import MODES, add, agent, asks, drive
from helpers import PROJECT, Disk, calls, cli, only_call, outline, rows, stored_bytes
from opentelemetry.sdk.trace import TracerProvider

from arcaeon_instrument import (
    DeniedError,
    InvalidInputError,
    LedgerSpanProcessor,
    Recorder,
    context,
    instrument,
    record_tool,
)

LIMITED = """version = "v7"
[[allow]]
name = "small"
principals = "agent://b*"
tools = ["pay", "add"]
arguments.properties = { cents.maximum = 100, a.maximum = 5, order.properties.cents.maximum = 100 }
[[deny]]
principals = "agent://banned"
tools = "*"
"""


def policy(text=LIMITED, name="policy.toml"):
    Path(name).write_text(text)
    return name


def paying(recorder, ran=None):
    """Return the tool `pay`, which appends its arguments to `ran`."""

    def pay(**given):
        if ran is not None:
            ran.append(given)

    return record_tool(pay, recorder=recorder)


@dataclass
class Order:
    cents: int


@pytest.mark.parametrize(
    ("principal", "arguments", "rule", "is_allowed"),
    [
        ("agent://billing", {"cents": 100}, "small", True),
        ("agent://billing", {"order": Order(5)}, "small", True),
        *(
            ("agent://billing", {"cents": each}, "small", False)
            for each in (101, "9999", float("nan"), [1], None)
        ),
        ("agent://billing", {"order": Order(500)}, "small", False),
        ("agent://billing", {"cents": 1, "Note": "other names are free"}, "small", True),
        ("agent://billing", {"cents": 1, "Cents": 500}, "small", False),
        ("agent://billing", {"order": {"cent\N{LATIN SMALL LETTER LONG S}": 500}}, "small", False),
        ("agent://banned", {"cents": 1}, "deny 1", False),
        ("agent://other", {"cents": 1}, None, False),
    ],
)
def test_only_what_a_rule_allows_runs(store, principal, arguments, rule, is_allowed):
    ran = []
    with context(principal=principal), suppress(DeniedError):
        paying(Recorder("billing", store=store, policy=policy()), ran)(**arguments)
    call = only_call(store)
    assert (bool(ran), call["status"], call["policy"]["rule"]) == (
        is_allowed,
        "ok" if is_allowed else "denied",
        rule,
    )
    assert call["authority"]["capability_version"] == "v7"
    assert rows(store)[1]["digest"] == call["policy"]["digest"]


@pytest.mark.parametrize("mode", MODES)
def test_the_model_is_told_and_the_agent_carries_on(store, mode):
    instrument("billing", store=store, policy=policy())
    drive(agent([add], asks(("add", {"a": 9, "b": 1})), asks(("add", {"a": 2, "b": 1}))), mode)
    denied, allowed = calls(store)
    assert (denied["status"], "`maximum` 5" in denied["error"], allowed["result"]) == ("denied", True, 3)


def test_a_denial_holds_when_nothing_can_be_recorded(store, monkeypatch):
    recorder = Recorder("billing", store=store, policy=policy(), on_failure="continue")
    pay = paying(recorder)
    pay(cents=1)
    disk = Disk(monkeypatch)
    disk.full = True
    with pytest.raises(DeniedError) as raised:
        pay(cents=999)
    disk.full = False
    recorder.flush()
    assert outline(store) == [("pay", "denied"), ("pay", "ok")]
    assert pickle.loads(pickle.dumps(raised.value)).rule == "small"


def test_a_span_is_only_judged_but_a_decorator_inside_it_stops_the_tool(store):
    recorder = Recorder("billing", store=store, policy=policy())
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    provider.get_tracer("t").start_span("execute_tool wipe").end()

    async def add(a):
        pytest.fail("it ran")

    with pytest.raises(DeniedError), provider.get_tracer("t").start_as_current_span("execute_tool add"):
        asyncio.run(record_tool(add, recorder=recorder)(9))
    assert [(call["status"], call["policy"]["verdict"]) for call in calls(store)] == [
        ("ok", "denied"),
        ("denied", "denied"),
    ]


def test_each_of_two_policies_can_stop_a_call(store):
    instrument("billing", store=store, policy=policy())
    strict = Recorder("billing", store=store, policy=policy('version = "0"', "none.toml"))
    with pytest.raises(DeniedError):
        record_tool(add.model_copy(), recorder=strict).invoke({"a": 1, "b": 1})
    assert (only_call(store)["status"], only_call(store)["policy"]["verdict"]) == ("denied", "denied")


def test_text_does_not_pass_a_limit_in_a_condition(store):
    rule = 'arguments = { if.properties.cents.maximum = 100, else.required = ["ticket"] }'
    pay = paying(Recorder("billing", store=store, policy=policy(RULE.replace('"a"', '"pay"') + rule)))
    pay(cents=5)
    pay(cents=500, ticket=1)
    with pytest.raises(DeniedError):
        pay(cents="500")


def test_another_spelling_does_not_pass_a_limit_in_a_condition(store):
    text = LIMITED.replace("arguments.properties = {", 'arguments.not.properties."to (a.b)".const = "x" # {')
    pay = paying(Recorder("billing", store=store, policy=policy(text)))
    pay(**{"to (a.b)": "y", "TO (A-B)": "x"})
    with pytest.raises(DeniedError, match="only in its case"):
        pay(**{"to (a.b)": "y", "TO (A.B)": "x"})


def test_a_secret_in_a_policy_is_not_stored(store):
    secret = "ghp_" + "aB3dE5" * 6
    text = LIMITED.replace("a.maximum = 5", f'a.const = "{secret}"')
    paying(Recorder("billing", store=store, policy=policy(text)))(cents=1)
    assert b"agent://banned" in stored_bytes(store)
    assert secret.encode() not in stored_bytes(store)


def test_a_pinned_schema(store):
    paying(Recorder("billing", store=store))()
    known = only_call(store)["authority"]["tool_schema_hash"]
    pinned = f'version = 1\n[[allow]]\nprincipals = "*"\ntools = "pay"\nschema_hash = "{known}"'
    recorder = Recorder("billing", store=store, policy=policy(pinned))
    paying(recorder)()
    with pytest.raises(DeniedError, match="not the pinned one"):
        record_tool(lambda more: 1, recorder=recorder, name="pay")(1)


RULE = 'version = "1"\n[[allow]]\nprincipals = "*"\ntools = "a"\n'


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("", "`version`"),
        ("version = 2026-08-25", "lacks quotes"),
        ('version = "1"\nmode = "audit"', "`mode`"),
        ('version = "1"\n\n[[allow]\n', "line 3"),
        (RULE + "[[allow]]\ntool = 'b'", "allow 2: Object contains unknown field `tool`"),
        (RULE + "arguments.properties.n.maximun = 1", "allow 1: arguments.properties.n: `maximun`"),
        (RULE + "arguments.n.maximum = 1", "goes under `properties`"),
        (RULE + "arguments.properties.n.maximum = 'x'", "allow 1: arguments.properties.n.maximum"),
        (RULE + "arguments.'$ref' = 'urn:elsewhere:1'", "allow 1: arguments"),
        (RULE + "arguments.const = 2026-08-25", "allow 1: arguments"),
    ],
)
def test_a_faulty_policy_is_refused_with_its_place(text, place):
    with pytest.raises(InvalidInputError, match=re.escape(place)):
        Recorder("billing", policy=policy(text))


def test_the_policy_in_the_manual_loads_as_windows_saves_it():
    text = (PROJECT / "docs/policy.md").read_text().split("```toml")[1].split("```")[0]
    Path("p.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert record_tool(lambda cents: 1, recorder=Recorder("billing-7", policy="p.toml"), name="refund")(5)


def replayed(*policy):
    """Return the exit code of `verify --replay`, and its counts that are not zero."""
    done = cli("verify", "--json", "--replay", *policy)
    return done.returncode, {name: n for name, n in json.loads(done.stdout)["replay"]["counts"].items() if n}


def test_replay_under_the_policy_of_the_time_and_under_a_new_one(store):
    with Recorder("billing", store=store, policy=policy()) as recorder:
        pay = paying(recorder)
        pay(cents=50)
        with suppress(DeniedError):
            pay(cents=500)
    assert replayed() == (0, {"allowed": 1, "stopped": 1})
    assert replayed(policy(LIMITED.replace("100", "10"), "new.toml")) == (1, {"violation": 1, "stopped": 1})
    paying(Recorder("billing", store=store, policy=policy(f'mode = "observe"\n{LIMITED}')))(
        cents=500, password="hunter22"
    )
    assert replayed() == (1, {"allowed": 1, "violation": 1, "stopped": 1})
    assert "(against the policy)" in cli("log").stdout


@pytest.mark.parametrize("how", ["masked", "digests", "erased", "no policy"])
def test_replay_never_calls_allowed_what_it_cannot_see(store, how):
    options = {"content": how != "digests", "policy": None if how == "no policy" else policy()}
    secrets = {"password": "x"} if how == "masked" else {}
    with Recorder("billing", store=store, **options) as recorder, context(subject="c"):
        paying(recorder)(cents=5, **secrets)
    if how == "erased":
        cli("erase", "--subject", "c", "--reason", "asked")
    assert replayed() == (3, {"cannot_tell": 1})
