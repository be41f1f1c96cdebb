"""The commands do what was typed, for the people who were named and for nobody else."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import click
import pytest
from helpers import PROJECT, calls, cli, command, stored_bytes

from arcaeon_instrument import InvalidInputError, Recorder, context
from arcaeon_instrument._internal.cli.main import commands


def call(recorder, tool, note="", *, model=None, provider=None, host_run_id=None, schema=None, **values):
    about = {"model": model, "provider": provider, "host_run_id": host_run_id, "schema": schema}
    with context(**values), recorder.call(tool, {"note": note}, via="test", **about) as started:
        started.result = "done"
    return started.id


@pytest.fixture
def bank(store):
    with Recorder("bank", store=store, agent_version="1.4.2", capability_version="v7") as recorder:
        call(recorder, "transfer", "iban-of-both", subject=["anna", "bo"], on_behalf_of="clerk-31")
        call(recorder, "refund", "iban-of-bo", subject="bo", attributes={"ticket": "T-9", "urgent": True})
        call(recorder, "refund_all", "iban-of-cy", subject="cy", approver="lead", schema={"type": "object"})
        call(recorder, "lookup", subject=42, model="small-1", provider="acme", host_run_id="run-77")
    with Recorder("shop", store=store) as recorder:
        call(recorder, "order", "address-in-shop", subject=42)


def tools(*arguments):
    return [
        json.loads(line)["tool"] for line in command("log", "--json", *arguments, output=True).splitlines()
    ]


def standalone(pack):
    script = PROJECT / "arcaeon_instrument" / "verify_proof.py"
    return subprocess.run([sys.executable, script, pack], capture_output=True, text=True)


def checked(pack, *more):
    Path("keys").write_text(command("key", output=True))
    return cli("verify-proof", pack, "--trust", "keys", *more)


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ("--subject anna", "transfer"),
        ("--subject bo", "transfer refund"),
        ("--subject anna --subject bo --subject cy", "transfer refund refund_all"),
        ("--subject b* --subject cy", "transfer refund refund_all"),
        ("--subject bo --tool refund --status ok --status error", "refund"),
        ("--tool refund*", "refund refund_all"),
        ("--tool REFUND* --tool r?fund --tool re%", ""),
        ("--tool lookup --tool order", "lookup order"),
        ("--namespace sh* --namespace bank --subject 42", "lookup order"),
        ("--principal agent://s*", "order"),
        ("--status unfinished --status error", ""),
        ("--on-behalf-of clerk-*", "transfer"),
        ("--attribute ticket=T-9", "refund"),
        ("--attribute urgent=true --attribute other=*", "refund"),
        ("--attribute ticket=T-", ""),
        ("--approver lead", "refund_all"),
        ("--agent-version 1.4.* --tool lookup --tool order", "lookup"),
        ("--capability-version v7 --subject 42", "lookup"),
        ("--schema-hash *", "refund_all"),
        ("--model small-1", "lookup"),
        ("--provider acme", "lookup"),
        ("--host-run-id run-77", "lookup"),
        ("--text of-cy --text address*shop", "refund_all order"),
        ("--on 2001-01-01 --on today --subject cy", "refund_all"),
        ("--on 2001-01-01 --on 2099-01-01", ""),
    ],
)
def test_filters_take_several_values_and_wildcards(bank, options, found):
    assert tools(*options.split()) == found.split()


def test_a_call_shows_all_that_was_said_about_it(bank, store):
    transfer, refund = calls(store, subject=["bo"])
    assert (transfer["subject"], transfer["subjects"]) == ("anna", ["anna", "bo"])
    assert (transfer["on_behalf_of"], transfer["agent_version"]) == ("clerk-31", "1.4.2")
    assert refund["attributes"] == {"ticket": "T-9", "urgent": True}
    ledger = (store / "ledgers" / "bank.jsonl").read_text()
    assert [private for private in ("anna", "clerk-31", "T-9") if private in ledger] == []


def test_an_empty_list_of_subjects_does_not_mean_everyone(bank, store):
    with pytest.raises(InvalidInputError, match="'subject' is empty"):
        calls(store, subject=[])


def options_with_one_value(group, path=()):
    for name in group.list_commands(click.Context(group)):
        found = group.get_command(click.Context(group), name)
        if isinstance(found, click.Group):
            yield from options_with_one_value(found, (*path, name))
        for option in found.params:
            if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                yield (*path, name), option.opts[0]


def test_no_command_quietly_drops_a_repeated_option():
    checked_options = list(options_with_one_value(commands))
    assert (("erase",), "--older-than") in checked_options
    for path, option in checked_options:
        with pytest.raises(click.UsageError, match=f"{option} takes one value"):
            command(*path, option, "1", option, "2")


def test_erasing_any_subject_of_a_call_erases_it(bank, store):
    assert command("erase", "--subject", "bo", "--subject", "cy", "--reason", "bo and cy asked") == 0
    assert [each["content"] for each in calls(store, namespace="bank")] == [*["erased"] * 3, "intact"]
    left = stored_bytes(store)
    assert [each for each in (b"iban-of", b"anna", b"clerk-31", b"T-9", b"bo and") if each in left] == []
    assert b"address-in-shop" in left
    assert tools("--subject", "bo") == ["transfer", "refund"]
    assert command("verify") == 0


def test_erase_takes_several_calls_and_no_wildcard(bank, store):
    refused = cli("erase", "--subject", "b*", "--reason", "asked")
    assert refused.returncode == 1 and "no wildcard" in refused.stderr
    first, _, third, *_ = (each["call"] for each in calls(store))
    assert command("erase", "--call", first, "--call", third, "--reason", "asked") == 0
    assert [each["content"] for each in calls(store)][:4] == ["erased", "intact", "erased", "intact"]


@pytest.mark.parametrize("action", [("erase", "--reason", "asked"), ("pack", "--out", "pack.zip")])
@pytest.mark.parametrize("vague", [(), ("--namespace", "*")])
def test_one_id_in_two_namespaces_is_refused(bank, store, action, vague):
    refused = cli(*action, "--subject", "42", *vague)
    assert refused.returncode == 1 and "bank, shop" in refused.stderr and "--all-namespaces" in refused.stderr
    assert {each["content"] for each in calls(store)} == {"intact"}
    assert not Path("pack.zip").exists()


@pytest.mark.parametrize(
    ("where", "states"),
    [
        ("--namespace shop", ["intact", "erased"]),
        ("--namespace shop --namespace bank", ["erased", "erased"]),
        ("--all-namespaces", ["erased", "erased"]),
    ],
)
def test_erase_reaches_the_namespaces_that_were_named(bank, store, where, states):
    assert command("erase", "--subject", "42", "--reason", "asked", *where.split()) == 0
    assert [each["content"] for each in calls(store, subject=42)] == states


@pytest.mark.parametrize(("subjects", "count"), [(["bo"], 2), (["anna", "cy"], 2), (["anna", "bo"], 2)])
def test_a_complete_pack_has_shared_calls_and_no_other_tenants_ledger(bank, subjects, count):
    named = [word for each in subjects for word in ("--subject", each)]
    assert command("pack", "--complete", "--out", "pack.zip", *named) == 0
    with zipfile.ZipFile("pack.zip") as pack:
        assert [name for name in pack.namelist() if name.startswith("ledgers/")] == ["ledgers/bank.jsonl"]
    done = checked("pack.zip", "--complete")
    assert done.returncode == 0 and f": {count}\n" in done.stdout
    alone = standalone("pack.zip")
    assert alone.returncode == 0 and f"exactly the {count} calls" in alone.stdout


def test_a_complete_pack_for_a_stranger_ships_no_ledger_and_proves_nothing(bank):
    assert "--all-namespaces" in cli("pack", "--complete", "--out", "x.zip", "--subject", "b*").stderr
    assert command("pack", "--complete", "--out", "x.zip", "--subject", "bo", "--subject", "stranger") == 0
    assert [checked("x.zip").returncode, standalone("x.zip").returncode] == [3, 3]


def test_a_pack_by_pattern_verifies(bank):
    assert command("pack", "--out", "pack.zip", "--subject", "b*") == 0
    assert [checked("pack.zip").returncode, standalone("pack.zip").returncode] == [0, 0]


def in_the_same_run(recorder):
    with recorder.run("agent"):
        call(recorder, "lookup", subject="anna")
        return call(recorder, "refund", "iban-that-was-left")


def under_the_same_parent(recorder):
    with recorder.call("batch", via="test") as parent:
        call(recorder, "lookup", subject="anna")
        lost = call(recorder, "refund", "iban-that-was-left")
    return parent.id, lost


@pytest.mark.parametrize("record", [in_the_same_run, under_the_same_parent])
def test_a_call_that_lost_its_subject_is_named(store, record):
    with Recorder("bank", store=store) as recorder:
        found = record(recorder)
        lost = [found] if isinstance(found, str) else list(found)
        with recorder.run("another"):
            unrelated = call(recorder, "clean_up")

    assert command("pack", "--complete", "--subject", "anna", "--out", "pack.zip") == 0
    for done in (checked("pack.zip"), standalone("pack.zip")):
        assert done.returncode == 3
        assert [each for each in (*lost, unrelated) if each in done.stdout] == lost

    erase = ("erase", "--subject", "anna", "--reason", "asked")
    done = cli(*erase, "--json")
    assert [each["call"] for each in json.loads(done.stdout)["related_without_subject"]] == lost
    assert lost[-1] in done.stderr
    assert command("erase", "--reason", "asked", *(word for each in lost for word in ("--call", each))) == 0
    assert cli(*erase).stderr == ""
