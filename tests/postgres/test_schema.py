"""What the database accepts from an agent's user, and that it stores rows as Python would."""

import json
import subprocess
import sys
from contextlib import closing, suppress
from typing import NamedTuple
from unittest import mock

import psycopg
import pytest
from databases import new_user, sql
from days import earlier
from helpers import PROJECT, calls, cli, record, reports, verdict
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.errors import InsufficientPrivilege, InvalidParameterValue

from arcaeon_instrument import ArcaeonError, Recorder, context, record_tool
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import chain_body
from arcaeon_instrument._internal.ledger.chain import GENESIS, seal, unsealed
from arcaeon_instrument._internal.ledger.entries import Entry, Subject, encode_entries, opening_row
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.ledger.runs import leaf_of
from arcaeon_instrument._internal.store.opening import open_store

pytestmark = pytest.mark.extended

BILLING = LedgerName("billing")
REFUSED = (InsufficientPrivilege, psycopg.DataError)


@pytest.fixture
def agent(server, url):
    """Return the URL of a user in the agent's role, in a database where `billing` has one signed call."""
    record(url)
    sql(url, cli("database", "roles").stdout)
    return new_user(server, url, "agent")


@pytest.fixture
def keyless(agent, monkeypatch):
    monkeypatch.delenv("ARCAEON_SIGNING_KEY")
    return agent


class Tip(NamedTuple):
    generation: int
    size: int
    chain: str
    ts: str
    content_size: int


def tip_of(url):
    ts = clock.now()
    generation, size, _, last, content_size = sql(url, "SELECT * FROM arcaeon.tip('billing', %s)", ts[:10])[0]
    return Tip(generation, size, json.loads(last)["chain"], ts, content_size)


def append(url, tip, bodies, envelopes=(), namespace="billing"):
    """Append as a client does. Return the stored rows, or None if the ledger is not as `tip` says."""
    query = "CALL arcaeon.append_rows(%s, %s, %s, %s, %s::bytea[], %s::bytea[], NULL, NULL, NULL, NULL, NULL)"
    return sql(url, query, namespace, tip.generation, tip.size, tip.ts[:10], bodies, list(envelopes))[0][1]


def append_chained(url, tip, rows, envelopes=b""):
    """Append as a client for schema 1 does, with false positions and search columns."""
    query = "SELECT arcaeon.append('billing', %s, %s, %s, %s, %s, %s, %s, '[[0, 0]]', '[]')"
    places = json.dumps([[1 << 30, 5, "erased", "x", "x", "x", "x", "x", "x", "x"]])
    values = (tip.generation, tip.size, tip.ts[:10], tip.content_size, rows, places, envelopes)
    with psycopg.connect(url, autocommit=True, cursor_factory=psycopg.ClientCursor) as connection:
        return connection.execute(query, values).fetchone()[0]


def append_row(url, tip, row, namespace="billing"):
    return append(url, tip, [chain_body({"ts": tip.ts, **row})], namespace=namespace)


def append_opening(url, name, succession):
    identity = open_store(url).identity()
    tip = tip_of(url)._replace(generation=name.generation, size=0, chain=GENESIS)
    if name.namespace != "billing":
        tip = tip._replace(content_size=0)
    return append_row(url, tip, opening_row(name, *identity, succession), name.namespace)


def assert_unharmed(url, count=2):
    """Check that the tenant goes on in the same ledger, and that all of its calls are found."""
    record(url)
    opened = open_store(url)
    assert opened.ledgers() == [BILLING] and opened.unrecognised() == []
    assert opened.index_fault(BILLING) is None
    assert len(calls(url, status="ok")) == count and verdict(url, strict=True)


@pytest.mark.parametrize("generation", [0, -1, 2, 3, 999_999_999, 1_000_000_000, 2**31 - 1])
def test_an_agent_cannot_start_a_generation_that_is_not_due(url, agent, generation):
    for reason in ("rotated", "damaged", "missing", None):
        with pytest.raises(REFUSED):
            append_opening(agent, LedgerName("billing", generation), {"reason": reason, "previous": None})
    with pytest.raises(REFUSED):
        append_opening(agent, LedgerName("other", generation), {})
    old_form = "SELECT arcaeon.append('billing', %s, 0, '2020-01-01', 0, '', '[]', '', '[]', '[]')"
    with pytest.raises(REFUSED):
        sql(agent, old_form, generation)
    assert_unharmed(url)


def test_an_agent_cannot_open_a_ledger_that_is_not_what_it_says(url, agent):
    for namespace in ("", "a b", "billing@2", "x" * 65, "a\n", "é"):
        with pytest.raises(InvalidParameterValue):
            append_opening(agent, LedgerName(namespace), {})
    falsehoods = ({"store": "0" * 32}, {"format": 9}, {"format": 1.0}, {"previous": "x"})
    for falsehood in falsehoods:
        with pytest.raises(InvalidParameterValue):
            append_opening(agent, LedgerName("other"), falsehood)
    with pytest.raises(InsufficientPrivilege):
        append_opening(agent, LedgerName("other"), {"op": "gap"})
    with earlier(3), pytest.raises(InvalidParameterValue, match="clocks"):
        append_opening(agent, LedgerName("other"), {})
    assert_unharmed(url)
    assert append_opening(agent, LedgerName("other"), {})


def test_an_agent_cannot_write_an_administrative_row(url, agent):
    administrative = ("erased", "retired", "chain_break_declared", "recovered", "ledger.close", "ledger.open")
    for op in (*administrative, "key", "sealed", "unheard.of", None, ["gap"]):
        with pytest.raises(InsufficientPrivilege):
            append_row(agent, tip_of(agent), {"op": op})
    with closing(open_store(agent).writer("billing")) as writer:
        with pytest.raises(ArcaeonError, match="may not write"):
            writer.rotate(print)
        with pytest.raises(ArcaeonError, match="may not start"):
            writer.abandon(writer.settle())
    assert_unharmed(url)


def test_an_owner_who_takes_the_agents_role_is_an_agent(url, agent):
    with pytest.raises(InsufficientPrivilege):
        append_row(f"{url}?options=-crole%3Darcaeon_agent", tip_of(url), {"op": "erased"})


def test_an_agent_cannot_choose_a_position(url, agent):
    tip = tip_of(agent)
    assert append_row(agent, tip._replace(size=tip.size + 1), {"op": "gap"}) is None
    with pytest.raises(InvalidParameterValue):
        append_row(agent, tip._replace(size=None), {"op": "gap"})
    line, _ = seal(tip.chain, chain_body({"op": "policy", "ts": tip.ts}))
    for elsewhere in ({"size": tip.size + 1}, {"size": 5}, {"size": -5}, {"content_size": 0}):
        assert append_chained(agent, tip._replace(**elsewhere), line) is False
    for size in (None, 0):
        with pytest.raises(REFUSED):
            append_chained(agent, tip._replace(size=size), line)
    assert append_chained(agent, tip, line)
    assert_unharmed(url)


def test_an_agent_cannot_write_a_row_that_would_not_verify(url, agent):
    members = [
        b'"op": "erased", "op": "gap"',
        b'"op": "gap", "a": 1',
        b'"a": {"b": 1, "aa": 2}, "op": "gap"',
        b'"op":"gap"',
        b'"%s": 1, "%s": 2, "op": "gap"' % (b"b" * 40, b"a" * 41),
        b'"op": "\\u0067ap"',
        b'"chain": "x", "op": "gap"',
        b'"artefact": {}, "op": "gap"',
        b'"a": 1, "artefact": {}, "op": "gap"',
        *(
            b'"a": %s, "op": "gap"' % value
            for value in (
                *rb'NaN -0 01 1e2 1.50 1E-07 0.00001 1e+15 1e999 [1.10] "\/" "\ud800" "\u000a"'.split(),
                *(b'"\xff"', b'"\0"', b'"\n"', b"9" * 5000, b"[" * 300 + b"]" * 300),
            )
        ),
    ]
    tip = tip_of(agent)
    sound = b'{"op": "gap", "ts": "%s"}' % tip.ts.encode()
    bodies = [b'{%s, "ts": "%s"}' % (each, tip.ts.encode()) for each in members]
    bodies += [b'{"op": "gap"}', sound.replace(b'"2', b'"1'), sound + b"\n", sound + b" ", b"", b"{}"]
    for body in (*bodies, None):
        with pytest.raises(REFUSED):
            append(agent, tip, [sound, body])
    lines = [seal(tip.chain, body)[0] for body in bodies[:3]]
    lines += [b"", b"\n", b"{}\n", sound + b"\n", seal(GENESIS, sound)[0], seal(tip.chain, sound)[0][:-1]]
    for line in lines:
        with pytest.raises(REFUSED):
            append_chained(agent, tip, line)
    assert_unharmed(url)


def test_an_agent_cannot_write_what_would_break_a_verdict_or_a_reader(url, agent):
    run = "a" * 32
    honest = {"run_id": run, "agent": "a, b: c", "ended": 1.5}
    of_another_run = {**honest, "run_id": "b" * 32}
    rows = [
        {"op": "run.end", "run": run},
        {"op": "run.end", "run": run, "record": honest, "leaf": "0" * 64},
        {"op": "run.end", "run": run, "record": of_another_run, "leaf": leaf_of(of_another_run)},
        {"op": "tool.start", "policy": 7},
        {"op": "tool.start", "policy": {"digest": [1]}},
        *({"op": "gap", "calls": calls} for calls in ("1", -1, 1.5, True, [1])),
        *(
            {"op": "gap", field: value}
            for field in ("since", "until", "call", "run", "parent", "owner", "subject", "digest")
            for value in (5, ["x"], {})
        ),
    ]
    tip = tip_of(agent)
    for row in rows:
        with pytest.raises(InvalidParameterValue, match=r"wrong type|its leaf"):
            append_row(agent, tip, row)
    assert_unharmed(url)
    assert append_row(
        agent, tip_of(agent), {"op": "run.end", "run": run, "record": honest, "leaf": leaf_of(honest)}
    )


def test_an_agent_that_leaves_its_transaction_open_loses_the_lock(url, agent):
    with closing(psycopg.connect(agent)) as idle:
        idle.execute("SELECT arcaeon.withdraw('billing', gen_random_uuid())")
        assert_unharmed(url)


def test_an_agents_row_binds_exactly_its_own_envelope(url, agent):
    tip = tip_of(agent)

    def encoded(offset):
        entry = Entry({"op": "policy"}, b"{}", salt="0" * 32)
        return encode_entries([entry], chain=tip.chain, ts=tip.ts, offset=offset, subject_key=None, store="")

    row, envelope, _ = encoded(tip.content_size)
    for rows, envelopes in (encoded(0)[:2], (row, b""), (row, envelope * 2), (row, envelope.upper())):
        with pytest.raises(InvalidParameterValue, match="envelope"):
            append_chained(agent, tip, rows, envelopes)
    with pytest.raises(InvalidParameterValue, match="envelope"):
        append(agent, tip, [unsealed(json.loads(row))], [envelope[:-1]])
    assert append_chained(agent, tip, row, envelope)
    assert_unharmed(url)


texts = st.text(max_size=6) | st.sampled_from(['": ', ": ", "\\", '\\"', "\\u0000", "\0", "1e+5,", "-0.0"])
numbers = st.integers() | st.floats(-9e15, 9e15) | st.sampled_from([1e15, 1e16, 1e-7, 1767225600.123456])
key_names = st.text("abz_-09Ze", min_size=1, max_size=32)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(key_names, inner, max_size=3),
    max_leaves=6,
)


def test_the_database_and_python_agree_on_what_is_canonical(url, agent):
    @settings(max_examples=600)
    @given(
        st.dictionaries(key_names, values, min_size=1, max_size=4),
        st.integers(0, 999),
        st.sampled_from(' 0\\"e.-a'),
    )
    def agree(value, position, inserted):
        canonical = chain_body(value).decode()
        position %= len(canonical)
        assert is_canonical(canonical)
        for other in (
            json.dumps(value, ensure_ascii=False),
            json.dumps(value, sort_keys=True),
            canonical[:position] + inserted + canonical[position:],
            canonical[:position] + canonical[position + 1 :],
        ):
            if is_canonical(other):
                assert chain_body(json.loads(other)).decode() == other

    def is_canonical(text):
        try:
            return connection.execute("SELECT arcaeon.is_canonical(%s)", [text]).fetchone()[0]
        except psycopg.DataError:
            return False

    with psycopg.connect(url, autocommit=True) as connection:
        agree()


def test_the_database_chains_rows_exactly_as_python_does(url, agent):
    rows = st.builds(
        lambda op, tool, value: {"op": op, "tool": tool, "value": value},
        st.sampled_from(["tool.start", "run.usage"]),
        texts | st.just('"offset": 0}'),
        st.integers() | st.lists(texts, max_size=2) | st.just({"offset": 0}),
    )
    content = st.none() | st.text(max_size=2000).map(lambda text: chain_body({"result": text}))
    entries = st.builds(
        Entry, rows, content, st.sampled_from([(), [Subject("x", keep_id=True)]]), st.just("0" * 32)
    )

    @settings(max_examples=60)
    @given(st.lists(entries, min_size=1, max_size=5), st.sampled_from([0, 1]))
    def agree(batch, user):
        tip = tip_of(url)
        with mock.patch.object(clock, "now", lambda: tip.ts):
            writers[user].append(batch)
        rows, envelopes, _ = encode_entries(
            batch, chain=tip.chain, ts=tip.ts, offset=tip.content_size, subject_key=b"b" * 64, store=""
        )
        query = "SELECT text FROM arcaeon.{} WHERE start >= %s ORDER BY start"
        for table, start, expected in (("entries", tip.size, rows), ("content", tip.content_size, envelopes)):
            assert b"".join(line + b"\n" for (line,) in sql(url, query.format(table), start)) == expected

    writers = [open_store(each).writer("billing") for each in (url, agent)]
    agree()
    assert open_store(url).index_fault(BILLING) is None
    assert not any(report.faults for report in reports(url))


def test_the_database_and_python_agree_on_the_search_columns(url, agent):
    names = st.sampled_from(["call", "run", "at", "tool", "status", "subject", "authority"])
    mostly_texts = st.one_of(texts, texts, texts, values)
    fields = st.dictionaries(
        names, mostly_texts | st.fixed_dictionaries({"principal": mostly_texts}), max_size=3
    )

    @settings(max_examples=150)
    @given(fields, st.sampled_from(["tool.start", "tool.end"]))
    def accept(row, op):
        with suppress(InvalidParameterValue):
            append_row(agent, tip, {**row, "op": op})

    tip = tip_of(url)
    accept()
    assert sql(url, "SELECT count(*) FROM arcaeon.entries")[0][0] > 20
    assert open_store(url).index_fault(BILLING) is None


def test_an_agent_records_everything_that_agents_do(url, keyless):
    with Recorder("support", store=keyless, principal='agent://"中"') as recorder, context(subject="x"):
        with recorder.run('job, "x": \0\\u0000\\u005f 中') as run:
            record_tool(abs, recorder=recorder, name="a\0\\u0000")(-1)
            run.add_usage(tokens=5, cost=1.5e-7)
            run.add_evidence({"checked": True})
        with closing(open_store(keyless).writer("support")) as writer:
            writer.append(
                [
                    Entry({"op": "gap", "calls": 2, "since": clock.now(), "until": None}),
                    Entry({"op": "policy"}),
                ]
            )
    ops = [
        op for (op,) in sql(url, "SELECT op FROM arcaeon.entries WHERE namespace = 'support' ORDER BY line")
    ]
    assert ops == ["ledger.open", "run.start", "tool.start", "tool.end", "run.end", "gap", "policy"]
    assert not any(report.faults for report in reports(url))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (None, "rotated"),
        ("DELETE FROM arcaeon.entries", "missing"),
        ("DELETE FROM arcaeon.entries WHERE line > 1", "damaged"),
        ("UPDATE arcaeon.entries SET text = 'x' || text WHERE line = 4", "damaged"),
    ],
)
def test_an_agent_starts_the_generation_that_is_due(url, keyless, edit, reason):
    if edit:
        sql(url, edit)
    else:
        with closing(open_store(url).writer("billing")) as writer, pytest.raises(ZeroDivisionError):
            writer.rotate(lambda closed: 1 / 0)
        assert append_row(keyless, tip_of(keyless), {"op": "gap"}) is None
    record(keyless)
    opening = json.loads(sql(url, "SELECT text FROM arcaeon.entries WHERE generation = 2 AND line = 1")[0][0])
    assert opening["reason"] == reason and opening["previous"]
    assert sql(url, "SELECT count(*) FROM arcaeon.entries WHERE generation = 2") == [(3,)]


def test_an_agent_records_policies_and_decisions_and_an_eraser_erases_days(server, url, keyless, monkeypatch):
    monkeypatch.setenv("ARCAEON_STORE", keyless)
    subprocess.run([sys.executable, PROJECT / "examples/spending_limit.py"], check=True, capture_output=True)
    ops = {op for (op,) in sql(url, "SELECT op FROM arcaeon.entries")}
    assert {"policy", "decision", "run.end"} <= ops
    with earlier(40):
        record(keyless)
    eraser = new_user(server, url, "eraser")
    assert cli("erase", "--older-than", "30d", "--reason", "age", "--store", eraser).returncode == 0
    assert len(sql(url, "SELECT 1 FROM arcaeon.shelf_day_ends")) == 1


def test_an_agent_cannot_lock_others_out_with_a_subject_key(server, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("ARCAEON_SUBJECT_KEY")
        record(url)
    sql(url, cli("database", "roles").stdout)
    assert sql(new_user(server, url, "agent"), "SELECT arcaeon.claim_subject_key('false')") == [(None,)]
    assert_unharmed(url)
    assert open_store(url).identity().subject_key


def test_an_agent_changes_only_its_own_key_values_and_heartbeats(server, url, agent):
    other = new_user(server, url, "agent", "2")
    signer = new_user(server, url, "signer")
    tables = {
        "shelf_pauses": "'n', ''",
        "shelf_hooks": "'n', ''",
        "shelf_policies": "'n', ''",
        "key_values": "'c', 'n', ''",
        "owners": "'n', now()",
    }
    for table, row in tables.items():
        sql(agent, f"INSERT INTO arcaeon.{table} VALUES ({row}, 'nobody')")
        change = "seen = now()" if table == "owners" else "data = 'x'"
        sql(agent, f"UPDATE arcaeon.{table} SET {change}")
        for statement in (f"UPDATE {{}} SET {change}", "DELETE FROM {}", "TRUNCATE {}", "BEGIN; LOCK {}"):
            with pytest.raises(InsufficientPrivilege):
                sql(other, statement.format(f"arcaeon.{table}"))
        assert sql(other, f"SELECT name FROM arcaeon.{table}") == [("n",)]
    for collection in ("pauses", "hooks", "policies", "c", "days", "erasures"):
        with pytest.raises(ArcaeonError, match=r"may not change|permission denied"):
            open_store(other).key_values(collection).remove("n")
    sql(signer, "DELETE FROM arcaeon.owners")
    sql(url, f"DROP USER agent_{url.rpartition('/')[2]}")
    open_store(other).key_values("pauses").remove("n")
    assert not sql(url, "SELECT 1 FROM arcaeon.owners UNION ALL SELECT 1 FROM arcaeon.shelf_pauses")


def test_an_agent_can_write_to_no_other_table_and_run_no_other_privileged_function(url, agent):
    writable = sql(
        agent,
        "SELECT relname FROM pg_class WHERE relnamespace = 'arcaeon'::regnamespace AND relkind = 'r' "
        "AND has_table_privilege(oid, 'INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER') ORDER BY 1",
    )
    assert sum(writable, ()) == ("key_values", "owners", "shelf_hooks", "shelf_pauses", "shelf_policies")
    privileged = sql(
        agent,
        "SELECT DISTINCT proname FROM pg_proc WHERE pronamespace = 'arcaeon'::regnamespace AND prosecdef "
        "AND prorettype <> 'trigger'::regtype ORDER BY 1",
    )
    assert sum(privileged, ()) == (
        *("allowed_namespaces", "append", "chain_rows", "claim_subject_key"),
        *("peers", "remove_value", "tip", "withdraw"),
    )
