"""Whatever a parser is given, it answers with a verdict or with one of our errors."""

import copy
import json
import random
import re
import shutil
import tomllib
from contextlib import suppress
from datetime import UTC
from pathlib import Path
from unittest import mock
from zipfile import ZipFile

import pytest
from evidence import fill
from helpers import DATA, calls, verdict
from traces import SPANS

from arcaeon_instrument import InvalidInputError, Recorder
from arcaeon_instrument._internal.adapters.claude_code import take_event
from arcaeon_instrument._internal.adapters.mcp.server import RecordingOptions, ServerState
from arcaeon_instrument._internal.adapters.mcp.session import McpSession, Refused
from arcaeon_instrument._internal.cli.main import main
from arcaeon_instrument._internal.ledger.clock import seconds_in
from arcaeon_instrument._internal.policy.rules import CallPolicy
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.search.filters import span_of, zone_named
from arcaeon_instrument.errors import ArcaeonError

SAMPLE = DATA / "format-1"
DAY = "2027-01-01.json"
DEEP = "@deep@"  # This stands for nesting that `json.dumps` could not write.
TEXTS = [
    "",
    " ",
    "x",
    "0",
    "-1",
    "\0",
    "\n",
    "\ud800",
    "é\u202e",
    "²",
    "../x",
    "9" * 5000,
    "[",
    "{}",
    "[[1]]",
]
TEXTS += ["0001-01-01", "9999-12-31", "NaN", "1e999", '{"a": "\\ud800"}', "[" * 3000]
NUMBERS = [0, -1, 1, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 0.5, 1e308, float("nan"), float("inf")]
VALUES = [
    *TEXTS,
    *NUMBERS,
    None,
    True,
    False,
    [],
    {},
    [[]],
    [None],
    [{}],
    {"": {}},
    {"\ud800": 1},
    DEEP,
    DEEP,
]
BYTES = [b"", b"\0", b"\xff", b"\n", b"\r", b'"', b"\\", b"{", b"[", b"-", b" ", b"9" * 30, b"\xef\xbb\xbf"]

POLICY = """version = "1"
mode = "enforce"
[[allow]]
name = "small"
principals = "*"
tools = ["pay", "B*"]
arguments.required = ["cents"]
arguments.properties = { cents.maximum = 100, to = { pattern = "^a", enum = ["a"] }, all.items.const = 1 }
arguments.not.properties.cents.multipleOf = 7
arguments.anyOf = [{ minProperties = 1 }, { "$ref" = "#/properties/to" }]
[[deny]]
principals = ["agent://banned"]
tools = "*"
"""


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


def damaged(data, rng):
    at = rng.randrange(len(data) + 1)
    put = rng.choice([rng.choice(BYTES), rng.randbytes(1), data[rng.randrange(at + 1) :][:20]])
    return data[:at] + put + data[at + rng.choice([0, 1, 1, 1, 8, len(data)]) :]


def places_in(value):
    for key in value if type(value) is dict else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from places_in(value[key])


def changed(value, rng, values=VALUES):
    """Replaces, removes or repeats a few members of a value. JSON inside a string is changed as JSON."""
    top = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places = list(places_in(top))
        holder, key = rng.choice(places)
        old, how = holder[key], rng.random()
        if how < 0.1 and holder is not top:
            del holder[key]
        elif how < 0.2:
            other, its_key = rng.choice(places)
            holder[key] = copy.deepcopy(other[its_key])
        elif how < 0.25 and type(old) is list:
            old += copy.deepcopy(old)
        elif how < 0.7 and type(old) is str:
            holder[key] = changed_text(old, rng)
        else:
            holder[key] = copy.deepcopy(rng.choice(values))
    return top[0]


def changed_text(text, rng):
    with suppress(ValueError, RecursionError):
        if text.startswith(("{", "[")):
            return written(changed(json.loads(text), rng), rng).decode()
    return rng.choice(
        [rng.choice(TEXTS), damaged(text.encode(errors="replace"), rng).decode(errors="replace")]
    )


def written(value, rng):
    depth = rng.choice([200, 400, 900, 20_000])
    return json.dumps(value).replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()


def mutated(value, rng):
    return (
        damaged(json.dumps(value).encode(), rng) if rng.random() < 0.2 else written(changed(value, rng), rng)
    )


def run(*arguments):
    """Runs a command in this process, for its exit code. A user would see any exception as a traceback."""
    with mock.patch("sys.argv", ["", *map(str, arguments)]), pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


@pytest.fixture
def sample():
    return shutil.copytree(SAMPLE, Path("sample")) / "agent-audit"


def test_spans(store, rng, scale, capsys):
    documents = [json.loads(path.read_bytes()) for path in sorted(SPANS.glob("*.json"))]
    documents = [each for each in documents if "resourceSpans" in each]
    codes = set()
    for batch in range(scale(2, 100)):
        lines = []
        for number, document in enumerate(documents):
            text = re.sub(r'(?<="traceId": ")\w{8}', f"{batch:04x}{number:04x}", json.dumps(document))
            lines += [mutated(json.loads(text), rng), with_other_attributes(json.loads(text), rng)]
        Path("spans.jsonl").write_bytes(b"\n".join(each.decode(errors="replace").encode() for each in lines))
        codes.add(run("import", "spans.jsonl", "--store", store, "--json"))
        assert json.loads(capsys.readouterr().out)["calls"]
    assert codes <= {0, 1} and verdict(store) and calls(store)


def with_other_attributes(document, rng):
    """The changed trace is still valid OTLP, so the odd values reach the code that reads attributes."""
    typed = [{"intValue": n} for n in NUMBERS[:8]] + [{"doubleValue": n} for n in (0.5, 1e308, "NaN", "inf")]
    typed += [{}, {"boolValue": True}, {"bytesValue": "/w=="}, {"kvlistValue": {}}]
    typed += [{"arrayValue": {"values": [each]}} for each in typed]
    places = list(places_in(document))
    ids = [holder[key] for holder, key in places if key == "spanId"]
    for holder, key in places:
        if key == "value" and rng.random() < 0.15:
            text = holder[key].get("stringValue")
            is_text = text and rng.random() < 0.7
            holder[key] = {"stringValue": changed_text(text, rng)} if is_text else rng.choice(typed)
        elif key in ("spanId", "parentSpanId") and rng.random() < 0.1:
            holder[key] = rng.choice(ids)
    return json.dumps(document).encode()


def as_toml(value):
    if type(value) is dict:
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items()) + "}"
    if type(value) is list:
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return repr(value) if type(value) is float else "2026-08-25" if value is None else json.dumps(value)


def test_policies(rng, scale):
    answers = set()
    for _ in range(scale(600, 30_000)):
        members = changed(tomllib.loads(POLICY), rng, [*VALUES, "#", {"$ref": "#"}])
        if type(members) is dict:
            text = "\n".join(f"{json.dumps(key)} = {as_toml(value)}" for key, value in members.items())
            data = text.replace(f'"{DEEP}"', "[" * 2000 + "]" * 2000).encode()
        else:
            data = damaged(POLICY.encode(), rng)
        Path("p.toml").write_bytes(data)
        try:
            policy = CallPolicy.read("p.toml")
        except InvalidInputError as error:
            assert "p.toml" in str(error)
            answers.add("refused")
        else:
            for arguments in ({"cents": 1, "to": "a", "all": [1]}, {"cents": 700, "to": 1, "all": [2]}, []):
                answers.add(policy.judge("agent://7", "pay", None, arguments).verdict)
    assert answers == {"refused", "allowed", "denied"}


def test_trust_policies(rng, scale):
    text, refused = (SAMPLE / "policy.txt").read_bytes(), 0
    for _ in range(count := scale(500, 50_000)):
        try:
            assert TrustFile.parse(damaged(text, rng).decode(errors="replace")).quorum
        except InvalidInputError:
            refused += 1
    assert 0 < refused < count


def exchange(number):
    meta = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "arcaeon.subject": "x"}
    call = {"name": "pay", "arguments": {"cents": 1}, "_meta": meta, "requestState": "s"}
    schema = {"properties": {"cents": {"type": "integer"}, "pin": {"format": "password"}}}
    result = {"content": [{"type": "text", "text": "paid"}], "structuredContent": {"a": 1}, "isError": False}
    for method, params, reply in (
        ("tools/list", {}, {"result": {"tools": [{"name": "pay", "inputSchema": schema}]}}),
        ("tools/call", call, {"result": result}),
        ("tools/call", call, {"error": {"code": -1, "message": "no", "data": {}}}),
        ("tools/call", call, {"result": {"resultType": "input_required", "requestState": "s"}}),
        ("tools/call", call, {"result": {"task": {"taskId": "t"}}}),
        ("tasks/get", {"taskId": "t"}, {"result": {"status": "failed", "statusMessage": "no"}}),
        ("notifications/cancelled", {"requestId": number, "reason": "late"}, {"result": {}}),
    ):
        envelope = {"jsonrpc": "2.0", "id": number}
        yield {**envelope, "method": method, "params": params}, envelope | reply


@pytest.fixture(params=["without a policy", "with a policy"])
def guarded(request, store):
    Path("p.toml").write_text(POLICY)
    policy = "p.toml" if request.param == "with a policy" else None
    with Recorder("billing", store=store, durability="os", policy=policy) as recorder:
        yield recorder


def test_proxy_frames(store, guarded, rng, scale):
    seam = McpSession(ServerState(guarded, RecordingOptions(address="s", label="s", max_frame=1 << 20)))
    for number in range(scale(60, 4000)):
        for messages in exchange(number):
            asked, reply = (mutated(m, rng) if rng.random() < 0.5 else written(m, rng) for m in messages)
            try:
                seam.from_client(asked + b"\n")
            except Refused as refused:
                answer = refused.answer  # A notification gets none.
                assert not answer or (b"\n" not in answer[:-1] and b'"jsonrpc":"2.0"' in answer)
            else:
                seam.from_server(reply + b"\n")
    seam.end_all(Outcome("error"))
    guarded.close()
    assert verdict(store) and {"ok", "error", "paused"} <= {call["status"] for call in calls(store)}


def test_hook_events(store, guarded, rng, scale):
    refused = 0
    for number in range(scale(80, 2000)):
        event = {"session_id": "s", "tool_name": "Bash", "tool_use_id": str(number), "agent_type": "a"}
        event |= {"tool_input": {"cents": 1}, "tool_response": {"out": "x"}, "error": "e", "duration_ms": 5}
        ending = rng.choice(["PostToolUse", "PostToolUseFailure", "PermissionDenied", "SessionEnd"])
        for name in ("PreToolUse", ending):
            try:
                data = mutated({"hook_event_name": name, **event}, rng)
                take_event(data, guarded.namespace, guarded.store.location, lambda: guarded)
            except ArcaeonError:
                refused += 1
    guarded.close()
    assert refused and verdict(store) and calls(store)


def test_proofs_of_calls(sample, rng, scale):
    proof, trust = json.loads((SAMPLE / "proof.json").read_bytes()), ("--trust", SAMPLE / "policy.txt")
    assert run("verify-proof", SAMPLE / "proof.json", *trust) == 0
    for _ in range(scale(200, 20_000)):
        Path("proof.json").write_bytes(data := mutated(proof, rng))
        assert run("verify-proof", "proof.json") in (1, 3)
        if run("verify-proof", "proof.json", *trust) == 0:
            assert {each["row"] for each in json.loads(data)["rows"]} == {e["row"] for e in proof["rows"]}


def test_proofs_of_runs(sample, rng, scale):
    proof = json.loads((SAMPLE / "run-proof.json").read_bytes())
    for _ in range(scale(150, 15_000)):
        Path("proof.json").write_bytes(data := mutated(proof, rng))
        if run("verify-proof", "proof.json", sample / "days" / DAY) != 1:
            assert json.loads(data).get("record") in (None, proof["record"])


def test_day_files(sample, rng, scale):
    day = json.loads((path := sample / "days" / DAY).read_bytes())
    for _ in range(scale(30, 1000)):
        path.write_bytes(data := mutated(day, rng))
        assert run("verify", sample) in (1, 3)
        if run("verify-proof", SAMPLE / "run-proof.json", path) != 1:
            assert json.loads(data)["leaves"] == day["leaves"]


@pytest.mark.parametrize("kind", ["ots", "tsr"])
def test_anchors(sample, kind, rng, scale):
    stamp = (path := (sample / "days" / DAY).with_suffix(f".{kind}")).read_bytes()
    codes = set()
    for _ in range(scale(60, 6000)):
        path.write_bytes(damaged(stamp, rng))
        codes.add(run("verify-anchor", sample / "days" / DAY, "--tsa-root", SAMPLE / "tsa-root.pem"))
    assert 1 in codes


@pytest.mark.parametrize("name", ["billing@2.checkpoints", "billing@2.jsonl"])
def test_checkpoints_and_rows(sample, name, rng, scale):
    lines = (path := sample / "ledgers" / name).read_bytes().splitlines(keepends=True)
    whole = [at for at, line in enumerate(lines) if line.endswith(b"}\n")]
    codes = set()
    for _ in range(scale(30, 1000)):
        at = rng.choice(whole)
        path.write_bytes(
            b"".join([*lines[:at], mutated(json.loads(lines[at]), rng), b"\n", *lines[at + 1 :]])
        )
        codes.add(run("verify", sample, *rng.choice([(), ("--json",), ("--trust", SAMPLE / "policy.txt")])))
        shutil.rmtree(sample / "cache", ignore_errors=True)
        assert run("log", "--store", sample, *rng.choice([(), ("--json",)])) in (0, 1, 3)
    assert 1 in codes


@pytest.mark.parametrize("part", ["content/billing", "keyring/keys/billing"])
def test_encrypted_lines_and_keys(part, monkeypatch, rng, scale):
    store = shutil.copytree(DATA / "format-2", Path("sample")) / "agent-audit"
    path = max((store / "private" / part).iterdir())
    lines = path.read_bytes().splitlines(keepends=True)
    whole = [at for at, line in enumerate(lines) if line.startswith(b"{")]
    codes = set()
    for _ in range(scale(12, 600)):
        at = rng.choice(whole)
        other = rng.choice([mutated(json.loads(lines[at]), rng), damaged(lines[at][:-1], rng)])
        path.write_bytes(b"".join([*lines[:at], other.replace(b'": ', b'":'), b"\n", *lines[at + 1 :]]))
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", rng.choice(["", "sample/content.key"]))
        codes.add(run("verify", store))
        codes.add(run("log", "--store", store))
        codes.add(run("erase", "--subject", "customer-812", "--dry-run", "--store", store))
    assert {0} < codes <= {0, 1, 3}


def test_packs(store, monkeypatch, rng, scale):
    fill(store, monkeypatch)
    assert run("pack", "--subject", "x", "--complete", "--out", "x.zip") == 0
    assert run("verify-proof", "x.zip", "--trust", "keys") == 0
    whole = Path("x.zip").read_bytes()
    with ZipFile("x.zip") as pack:
        files = {name: pack.read(name) for name in pack.namelist()}
    for _ in range(scale(100, 3000)):
        name = rng.choice(["evidence.json"] * 8 + list(files))
        data = mutated(json.loads(files[name]), rng) if name.endswith(".json") else damaged(files[name], rng)
        with ZipFile("x.zip", "w") as pack:
            for member, held in (files | {name: data}).items():
                pack.writestr(member, held)
        if run("verify-proof", "x.zip", "--trust", "keys") == 0 and name == "evidence.json":
            assert rows_in(data) == rows_in(files[name])
    directory = whole.index(b"PK\1\2")
    for _ in range(scale(60, 2000)):
        at = rng.choice([rng.randrange(60), rng.randrange(directory, len(whole))])
        Path("x.zip").write_bytes(whole[:at] + bytes([rng.choice([0, 1, 12, 14, 255])]) + whole[at + 1 :])
        assert run("verify-proof", "x.zip") in (1, 3)


def rows_in(evidence):
    return [row[:2] for ledger in json.loads(evidence)["ledgers"] for row in ledger["rows"]]


def test_time_spellings(rng, scale):
    words = "2026-08-25 0001-01-01 9999-12-31 25 31 0 00 99 999999 1.5 Aug feb 29 T Z UTC +02:00 -23:59 +19"
    words += " 14:00 24:00 23:59:60 pm am at ago last the th monday yesterday now h d y months / - . , : ٣ ²"
    words = [*words.split(), "Europe/Berlin", "Europe", "local", "..", "\0", "\ud800", "9" * 5000]
    zones, read = [UTC, None, zone_named("+14:00"), zone_named("America/New_York")], 0
    for _ in range(scale(1000, 30_000)):
        text = rng.choice(["", " "]).join(rng.choices(words, k=rng.randint(1, 4)))
        with suppress(InvalidInputError):
            start, end = span_of(text, rng.choice(zones))
            assert start <= end and start.tzinfo is UTC
            read += 1
        with suppress(InvalidInputError):
            assert seconds_in(text) >= 0
        with suppress(InvalidInputError):
            assert span_of("today", zone_named(text))
    assert read


@pytest.mark.parametrize("duration", ["NaN", "Infinity", "-1"])
def test_a_hook_event_with_an_impossible_duration_is_still_recorded(store, recorder, duration):
    event = f'{{"hook_event_name": "PostToolUse", "tool_name": "Bash", "duration_ms": {duration}}}'
    take_event(event.encode(), recorder.namespace, recorder.store.location, lambda: recorder)
    assert [call["status"] for call in calls(store)] == ["ok"]


@pytest.mark.parametrize("op", ["ledger.open", "run.start", "tool.start", "tool.end", "run.end"])
def test_a_row_with_fields_of_the_wrong_type_is_a_break_for_every_reader(sample, op):
    path = sample / "ledgers" / "billing@2.jsonl"
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    row = next(row for row in rows if row["op"] == op)
    whole, run_id = dict(row), next(row["run"] for row in rows if "run" in row)
    Path("p.toml").write_text(POLICY)
    nested = {"principal": [1], "status": [1]}
    for wrong, kept in (
        (nested, ("op", "call", "run")),
        (10**400, ("op", "call", "run")),
        (None, ("op", "run")),
        (None, ("op",)),
    ):
        row.update({key: value if key in (*kept, "chain") else wrong for key, value in whole.items()})
        path.write_text("".join(json.dumps(each) + "\n" for each in rows))
        for command in (["log"], ["runs"], ["show", run_id], ["verify", "--replay", "p.toml"]):
            assert run(*command, "--store", sample) == 1


def test_an_id_with_half_a_character_can_be_looked_up(sample):
    path = sample / "ledgers" / "billing@2.jsonl"
    path.write_text(
        path.read_text().replace('"op": "tool.start"', '"op": "tool.start", "resumes": "\\ud800"')
    )
    assert run("log", "--store", sample) == 1
