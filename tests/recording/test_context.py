import asyncio

import pytest
from helpers import calls, ledger_of, only_call, rows, stored_bytes

from arcaeon_instrument import Recorder, attach, bind_artefact, context, digest_bytes, record_tool


def test_rows_hold_no_content_and_equal_values_get_different_digests(store, recorder):
    tool = record_tool(lambda name: f"hello {name}", recorder=recorder)
    with context(subject="customer-812", approver="ann@example.com"):
        tool("Zebedee")
        tool("Zebedee")
    public = ledger_of(store).read_text()
    assert not any(word in public for word in ("Zebedee", "customer-812", "ann@"))
    assert len({row["artefact"]["digest"] for row in rows(store)[1:]}) == 4
    assert [(call["subject"], call["approver"]) for call in calls(store)] == [
        ("customer-812", "ann@example.com")
    ] * 2


def test_contexts_nest_and_stay_apart_across_tasks(store, recorder):
    @record_tool(recorder=recorder)
    async def serve(customer):
        await asyncio.sleep(0)

    async def request(customer):
        with context(subject=customer):
            await serve(customer)

    async def main():
        with context(namespace="tenant-a", principal="agent://seven"):
            await asyncio.gather(*map(request, range(20)))

    asyncio.run(main())
    found = calls(store, namespace="tenant-a")
    assert len(found) == 20
    assert all(call["subject"] == str(call["arguments"]["customer"]) for call in found)
    assert {call["authority"]["principal"] for call in found} == {"agent://seven"}
    assert len(calls(store, subject="7")) == 1


def test_without_content_a_subject_can_be_found_but_is_not_stored(store):
    with Recorder("billing", store=store, content=False) as recorder, context(subject="customer-812"):
        record_tool(lambda: 1, recorder=recorder)()
    assert len(calls(store, subject="customer-812")) == 1
    assert b"customer-812" not in stored_bytes(store)


def test_attachments_go_to_the_innermost_call_even_if_it_fails(store, recorder):
    @record_tool(recorder=recorder)
    def inner():
        attach(b"inner")
        raise KeyError

    @record_tool(recorder=recorder)
    def outer():
        with pytest.raises(KeyError):
            inner()
        attach(bind_artefact(b"outer"))

    outer()
    for call in calls(store):
        assert [bound["digest"] for bound in call["attachments"]] == [digest_bytes(call["tool"].encode())]
    with pytest.warns(UserWarning, match="outside"):
        attach(b"nowhere")


def test_options_come_from_the_environment(tmp_path, monkeypatch):
    settings = {
        "STORE": "elsewhere",
        "NAMESPACE": "ops",
        "PRINCIPAL": "p",
        "CAPABILITY_VERSION": "v9",
        "TIME_SOURCE": "ntp",
        "REDACT": "iban, ssn",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"ARCAEON_{name}", value)
    record_tool(lambda ssn: None)("078")
    call = only_call(tmp_path / "elsewhere")
    assert (call["namespace"], call["arguments"]) == ("ops", {"ssn": "[masked:custom]"})
    assert (
        call["authority"].items()
        >= {"principal": "p", "capability_version": "v9", "time_source": "ntp"}.items()
    )


@pytest.mark.parametrize(
    "option", [{"durability": "fast"}, {"on_failure": "ignore"}, {"content": "no"}, {"principal": 7}]
)
def test_a_wrong_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Recorder("billing", **option)


def test_a_wrong_variable_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ARCAEON_CONTENT", "nope")
    with pytest.raises(ValueError, match="ARCAEON_CONTENT"):
        Recorder("billing")
