import base64
import copy
import datetime
import decimal
import enum
import io
import itertools
import json
import uuid
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import pydantic
import pytest
from helpers import API_KEY, content_of, only_call, stored_bytes, verdict
from hypothesis import given
from hypothesis import strategies as st

from arcaeon_instrument import Recorder, digest_bytes, digest_json, record_tool
from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data, masker
from arcaeon_instrument._internal.masking.values import Copier


class Colour(enum.Enum):
    RED = "red"


class Account(pydantic.BaseModel):
    name: str
    login: pydantic.SecretStr
    notes: str = pydantic.Field("internal", repr=False)


@dataclass
class Point:
    x: int
    hidden: str = field(default="internal", repr=False)


class Unprintable:
    def __repr__(self):
        raise RuntimeError


class Plain:
    def __init__(self, inner=None):
        self.inner, self._private = inner, 1


def cycle():
    value = {"items": []}
    value["items"].append(value)
    return value


def echo(recorder, value):
    assert record_tool(lambda value: value, recorder=recorder)(value) is value


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (Account(name="a", login="b"), {"name": "a", "login": "[masked:secret]", "notes": "[masked:hidden]"}),
        (Point(1), {"x": 1, "hidden": "[masked:hidden]"}),
        (b"hi", {"bytes": 2, "text": "hi"}),
        (bytearray(b"\xff"), {"bytes": 1, "base64": "/w=="}),
        ((datetime.date(2026, 8, 25), datetime.timedelta(hours=1)), ["2026-08-25", "1:00:00"]),
        ([float("nan"), float("-inf"), 1e-7, 10**30], ["NaN", "-Infinity", 1e-7, 10**30]),
        (
            [decimal.Decimal("1.10"), uuid.UUID(int=1), PurePosixPath("/a")],
            ["1.10", str(uuid.UUID(int=1)), "/a"],
        ),
        ({Colour.RED: {Colour.RED}}, {"red": ["red"]}),
        (
            {1: "a", "1": "b", None: "c", "\udc80": "\ud800"},
            {"1": "a", "1 (2)": "b", "None": "c", "\\udc80": "\\ud800"},
        ),
        (cycle(), {"items": ["<cycle>"]}),
        (Unprintable(), "<Unprintable that cannot be printed>"),
        (Plain(Plain()), {"inner": "<Plain>"}),
        pytest.param(1 << 20_000, hex(1 << 20_000), id="huge"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_value_is_recorded(store, recorder, value, kept):
    echo(recorder, value)
    call = only_call(store)
    assert call["arguments"] == {"value": kept} and call["result"] == kept
    assert verdict(store)


def test_nothing_is_consumed_or_changed(recorder):
    numbers, file, secrets = iter([1, 2]), io.StringIO("text"), {"password": "p", "list": [API_KEY]}
    before = copy.deepcopy(secrets)
    echo(recorder, [numbers, file, secrets])
    assert (list(numbers), file.read(), secrets) == ([1, 2], "text", before)


def test_arguments_are_recorded_as_they_were_before_the_tool_changed_them(store, recorder):
    record_tool(lambda items: items.append(2), recorder=recorder)([1])
    assert only_call(store)["arguments"] == {"items": [1]}


def test_a_very_deep_value_is_cut(store, recorder):
    value = []
    for _ in range(5000):
        value = [value]
    echo(recorder, value)
    assert "nested too deeply" in str(only_call(store)["result"])


def test_a_value_that_unfolds_without_end_is_cut():
    value = ["x"]
    for _ in range(60):
        value = [value, value]
    assert "too large" in str(Copier(bytes, most_values=1000).copy(value))


def test_a_long_value_keeps_its_start_its_size_and_the_digest_of_its_masked_form(store, recorder):
    text = "fifty megabytes, " * 3_000_000
    record_tool(lambda amount, scan: scan, recorder=recorder)(12, text + API_KEY)
    call, masked = only_call(store), (text + "[masked:api_key]").encode()
    assert call["result"] == {
        "truncated": True,
        "start": text[:65536],
        "size": len(masked),
        "digest": digest_bytes(masked),
    }
    assert call["arguments"] == {"amount": 12, "scan": call["result"]}
    assert content_of(store).stat().st_size < 200_000


def test_without_content_only_digests_are_kept(store):
    with Recorder("billing", store=store, content=False) as recorder:
        echo(recorder, {"name": "Annabel", "password": "hunter2"})
    assert only_call(store)["result"]["digest"] == digest_json(
        {"name": "Annabel", "password": "[masked:password]"}
    )
    assert b"Annabel" not in stored_bytes(store)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=60) | st.decimals()
_KEYS = st.sampled_from(["a", "b", "é", 1, "1"])


@given(
    st.recursive(
        _SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner), max_leaves=8
    ),
    st.integers(0, 8),
)
def test_a_table_is_copied_as_its_rows_are_one_by_one(row, odd_one):
    rows = [{"id": 4111111111111111 + n, "row": row} if n != odd_one else {"row": [row]} for n in range(12)]
    together, apart = Copier(bytes), Copier(bytes)
    assert together.copy(rows) == [apart.copy(each) for each in rows]
    assert together.texts == apart.texts


@pytest.mark.parametrize("shape", [dict, list])
def test_a_long_table_is_copied_as_its_rows_are_one_by_one(shape):
    cells = [None, True, 0, -7, 4111111111111111, -(10**500), 0.5, float("nan"), "", "text " * 20, "\ud800"]
    cells += [b"x", (1, "a"), ["b", 2.0], {"c": float("inf")}]
    for usual, odd in itertools.product(cells, cells):
        rows = [{"id": n, "cell": odd if n == 20 else copy.deepcopy(usual)} for n in range(40)]
        rows[5] = dict(reversed(rows[5].items())) if usual is odd else rows[5]
        rows = rows if shape is dict else [list(row.values()) for row in rows]
        before, together, apart = repr(rows), Copier(bytes), Copier(bytes)
        assert repr(together.copy(rows)) == repr([apart.copy(each) for each in rows])
        assert together.texts == apart.texts and repr(rows) == before


def test_a_long_table_of_one_vast_text_is_cut():
    copies = Copier(bytes, most_values=10_000).copy([["x" * 50_000] for _ in range(40)])
    assert copies[0] == ["x" * 50_000] and copies[-1] == ["<not recorded: too large>"]


def test_rows_of_a_table_may_point_at_each_other():
    rows = [{"id": n} for n in range(10)]
    rows[0]["next"], rows[2]["self"], rows[3]["table"] = rows[1], rows[2], rows
    first, _, looped, inside, *_ = Copier(bytes).copy(rows)
    assert first == {"id": 0, "next": {"id": 1}} and inside == {"id": 3, "table": "<cycle>"}
    assert looped == {"id": 2, "self": "<cycle>"}


def test_children_that_point_at_their_parents_are_copied_once():
    folders = [{"name": n} for n in range(8)]
    for folder in folders:
        folder["files"] = [{"parent": folder} for _ in range(500)]
    assert Copier(bytes).copy(folders) == [
        {"name": n, "files": [{"parent": "<cycle>"}] * 500} for n in range(8)
    ]


def test_a_very_deep_table_is_cut(store, recorder):
    rows = [[] for _ in range(10)]
    for _ in range(500):
        rows = [[row] for row in rows]
    echo(recorder, rows)
    assert "nested too deeply" in str(only_call(store)["result"]) and verdict(store)


def test_a_list_with_too_many_values_keeps_its_start():
    kept = Copier(bytes, most_values=1000).copy([{"n": [n]} for n in range(2000)])
    assert kept[:2] == [{"n": [0]}, {"n": [1]}] and "too large" in kept[-1]


_MANY = 40_000
_SECRET = "Zq7vT2mXk9Lp4Rw8"


@pytest.mark.parametrize(
    "make",
    [
        lambda: f"DB_PASSWORD={_SECRET}\n" * _MANY,
        lambda: "user,password\n" + f"annabel-lee-x,{_SECRET}\n" * _MANY,
        lambda: f"password={_SECRET}\n" + f"{_SECRET} and so on and on\n" * _MANY,
        lambda: [{"password": _SECRET}] * _MANY,
        lambda: json.dumps({"columns": ["user", "password"], "data": [["annabel", _SECRET]] * _MANY}),
        lambda: b"\xff" + f"\0\0\0password={_SECRET}".encode() * _MANY,
    ],
)
def test_a_vast_value_that_is_too_much_work_to_mask_keeps_its_masked_start(make, monkeypatch):
    monkeypatch.setattr(masker, "_MOST_WORK", 2000)
    given_arguments = {"file": make(), "cents": 12}
    data = envelope_data({"arguments": given_arguments}, Masker(BUILT_IN), content=True)
    kept = json.loads(data)["arguments"]
    shown = str(base64.b64decode(kept["file"]["base64"]) if "base64" in kept["file"] else kept["file"])
    assert kept["cents"] == 12 and shown.count("[masked:password]") > 500 and _SECRET[:4] not in shown
    assert "<not recorded: too large>" in shown and len(data) < 200_000


def test_a_value_within_the_size_limit_is_masked_whole_however_much_work_that_is(monkeypatch):
    monkeypatch.setattr(masker, "_MOST_WORK", 100)
    data = envelope_data({"result": f"{API_KEY}\n" * 5000}, Masker(BUILT_IN), content=True)
    assert json.loads(data) == {"result": "[masked:api_key]\n" * 5000}


def _stored(name, value):
    return json.loads(envelope_data({name: value}, Masker(BUILT_IN), content=True))[name]


@pytest.mark.parametrize("inside", [5, 12, 20])
@pytest.mark.parametrize("secret", ["4111 1111 1111 1111 ", 'password="plum otter violin" ', f"{API_KEY},"])
def test_a_secret_that_straddles_the_cut_is_masked(secret, inside, monkeypatch):
    monkeypatch.setattr(masker, "_MOST_WORK", 2000)
    shown = _stored("result", "." * ((128 << 10) - inside - 1) + " " + secret + "key " * 300_000)
    assert shown.endswith("too large>") and not any(part in shown for part in ("4111", "plum", API_KEY[:4]))


def test_a_field_after_the_cut_still_labels_what_is_kept(monkeypatch):
    monkeypatch.setattr(masker, "_MOST_WORK", 2000)
    data = {f"part{n}": _SECRET * 100 for n in range(60)}
    shown = str(_stored("result", [{"data": data, "kind": "Secret"}] * 12 + ["key " * 3000]))
    assert "[masked:secret]" in shown and _SECRET not in shown


@pytest.mark.parametrize(
    "padding", [{"a": "\x01key " * 300_000}, {f"a{n}": "x" * 100_000 for n in range(12)}]
)
def test_padding_in_other_arguments_does_not_hide_a_command(padding, monkeypatch):
    monkeypatch.setattr(masker, "_MOST_WORK", 2000)
    command = "ls; " * 2000 + "reboot"
    assert _stored("arguments", padding | {"command": command})["command"] == command


def test_a_vast_text_of_programs_that_read_passwords_is_cut(monkeypatch):
    monkeypatch.setattr(masker, "_MOST_WORK", 2000)
    assert _stored("result", "sudo -S\n" * 500 + "." * (1 << 20)).endswith("<not recorded: too large>")


def test_a_large_coloured_log_keeps_its_digest():
    log = "test_a.py \x1b[32mPASSED\x1b[0m \x1b[32m[ 1%]\x1b[0m\n" * 30_000
    assert _stored("result", log)["digest"] == digest_bytes(log.encode())
