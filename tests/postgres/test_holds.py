"""Legal holds and the least period stop removals, on a folder and in a database."""

import json

import pytest
from days import date, earlier
from helpers import calls, cli, command, stored_bytes

from arcaeon_instrument import InvalidInputError, Recorder, context
from arcaeon_instrument._internal import holds
from arcaeon_instrument._internal.recording.notes import PausedCall
from arcaeon_instrument._internal.retention import erase as erasing
from arcaeon_instrument._internal.store.opening import open_store

WHY = ("--reason", "because")


@pytest.fixture(params=["folder", pytest.param("database", marks=pytest.mark.extended)])
def anywhere(request, store):
    return store if request.param == "folder" else request.getfixturevalue("url")


def pay(store, note, subject, days_ago=0, namespace="billing"):
    with earlier(days_ago), Recorder(namespace, store=store) as recorder, context(subject=subject):
        call = recorder.call("pay", {"note": note}, via="test")
        call.succeed("paid")
    return call.id


def readable(store):
    return [call["arguments"]["note"] for call in calls(store) if call["content"] == "intact"]


def listed(*options):
    return list(map(json.loads, command("hold", "list", "--json", *options, output=True).splitlines()))


def test_a_held_subject_cannot_be_erased_until_the_release(anywhere):
    own = pay(anywhere, "own", "anna")
    pay(anywhere, "shared", ["bo", "anna"])
    pay(anywhere, "other", "bo")
    assert command("hold", "add", "--subject", "anna", "--reason", "anna v. us", "--by", "legal") == 0
    (hold,) = listed()
    assert (hold["subject"], hold["by"], hold["reason"]) == ("anna", "legal", "[subject] v. us")

    for target in (("--subject", "anna"), ("--subject", "bo", "--subject", "anna"), ("--call", own)):
        refused = cli("erase", *target, *WHY)
        assert refused.returncode == 1 and f"hold {hold['hold']}, which legal placed" in refused.stderr
    assert readable(anywhere) == ["own", "shared", "other"]
    partly = cli("erase", "--subject", "bo", *WHY)
    assert partly.returncode == 3 and "on hold: 1." in partly.stdout
    assert readable(anywhere) == ["own", "shared"]

    assert command("hold", "release", "--subject", "anna", *WHY) == 0
    assert listed() == []
    assert command("erase", "--subject", "anna", *WHY) == 0
    assert readable(anywhere) == []
    assert command("verify") == 0


def test_a_sweep_leaves_held_calls_and_takes_the_others_of_their_day(anywhere):
    pay(anywhere, "alone", "bo", 41)
    pay(anywhere, "held", "anna", 40)
    pay(anywhere, "beside", "bo", 40)
    pay(anywhere, "other tenant", "anna", 40, "shop")
    assert "billing, shop" in cli("hold", "add", "--subject", "anna", *WHY).stderr
    assert command("hold", "add", "--subject", "anna", "--namespace", "billing", *WHY) == 0
    swept = cli("erase", "--older-than", "30d", *WHY)
    assert swept.returncode == 0 and "calls that stay, because of a legal hold" in swept.stdout
    assert readable(anywhere) == ["held"]
    assert command("verify") == 0
    assert command("hold", "release", "--subject", "anna", *WHY) == 0
    assert command("erase", "--older-than", "30d", *WHY) == 0
    assert readable(anywhere) == []
    assert command("verify") == 0


def test_a_hold_on_all_namespaces_covers_later_ones_until_it_is_released_there(anywhere):
    pay(anywhere, "first", "anna", 40)
    assert command("hold", "add", "--subject", "anna", "--all-namespaces", *WHY) == 0
    pay(anywhere, "later", "anna", 40, "shop")
    pay(anywhere, "free", "bo", 40, "other")
    assert command("erase", "--subject", "anna", "--namespace", "shop", *WHY) == 1
    assert command("rotate", "other") == command("retire", "other", "--through", 1) == 0
    assert command("hold", "release", "--subject", "anna", "--namespace", "billing", *WHY) == 0
    assert command("erase", "--older-than", "30d", *WHY) == 0
    assert readable(anywhere) == ["later"]
    assert {(hold["namespace"], hold["reason"]) for hold in listed()} == {
        ("other", "because"),
        ("shop", "because"),
    }
    assert command("hold", "release", "--subject", "anna", "--all-namespaces", *WHY) == 0
    pay(anywhere, "last", "anna", 40, "new")
    assert command("erase", "--subject", "anna", "--all-namespaces", *WHY) == 0
    assert (readable(anywhere), listed()) == ([], [])
    assert command("verify", "--namespace", "billing", "--namespace", "shop") == 0


def test_a_released_hold_does_not_come_back_when_its_release_is_retired(anywhere):
    pay(anywhere, "first", "anna")
    pay(anywhere, "second", "bo", 0, "shop")
    assert command("hold", "add", "--subject", "anna", "--all-namespaces", *WHY) == 0
    assert command("hold", "release", "--subject", "anna", "--namespace", "shop", *WHY) == 0
    for generation in (1, 2):
        assert command("rotate", "shop") == command("retire", "shop", "--through", generation) == 0
        assert [hold["namespace"] for hold in listed()] == ["billing"]
    assert command("verify") == 3


def test_work_in_one_namespace_does_not_scan_the_others_for_holds(anywhere, monkeypatch):
    pay(anywhere, "first", "anna")
    assert command("hold", "add", "--subject", "anna", "--all-namespaces", *WHY) == 0
    pay(anywhere, "later", "anna", 0, "shop")
    pay(anywhere, "free", "bo", 0, "shop")
    scanned, scan = set(), holds.marked_rows
    monkeypatch.setattr(holds, "marked_rows", lambda *args: scanned.add(args[1].namespace) or scan(*args))
    assert command("erase", "--subject", "anna", "--namespace", "shop", *WHY) == 1
    assert command("erase", "--subject", "bo", "--namespace", "shop", *WHY) == 0
    assert scanned == {"shop"}


def test_a_hold_on_a_namespace_stops_everything_there(store):
    pay(store, "held", "anna", 40)
    pay(store, "free", "bo", 40, "shop")
    assert command("hold", "add", "--namespace", "billing", *WHY) == command("rotate") == 0
    assert command("erase", "--subject", "anna", *WHY) == command("retire", "billing", "--through", 1) == 1
    assert cli("hold", "release", "--subject", "anna", *WHY).returncode == 1
    assert "everything stays" in cli("erase", "--older-than", "1d", *WHY).stdout
    assert readable(store) == ["held"]
    assert command("hold", "release", "--namespace", "billing", *WHY) == 0
    assert command("retire", "billing", "--through", 1) == 0


def test_each_matter_has_its_own_hold_and_none_keeps_an_erased_id(store):
    pay(store, "first", "customer-812")
    assert command("rotate") == 0
    for matter in ("one", "two"):
        assert command("hold", "add", "--subject", "customer-812", "--reason", matter) == 0
    assert "choose with --id" in cli("hold", "release", "--subject", "customer-812", *WHY).stderr
    for hold in listed():
        assert command("erase", "--subject", "customer-812", *WHY) == 1
        assert command("retire", "billing", "--through", 1) == 1
        assert command("hold", "release", "--id", hold["hold"], "--reason", "customer-812 settled") == 0
    assert command("erase", "--subject", "customer-812", "--by", "privacy-team", *WHY) == 0
    assert b"customer-812" not in stored_bytes(store)
    events = map(json.loads, command("feed", "--to", "-", "--once", output=True).splitlines())
    made = [(event["type"], event["by"]) for event in events if "by" in event]
    assert [kind for kind, _ in made] == ["hold", "hold", "hold_release", "hold_release", "erasure"]
    assert made[-1][1] == "privacy-team" and "@" in made[0][1]


def test_the_period_stops_sweeps_and_retiring_but_not_a_persons_request(anywhere):
    pay(anywhere, "old", "anna", 200)
    assert command("retention", "--at-least", "180d") == command("rotate") == 0
    pay(anywhere, "young", "bo", 100)
    pay(anywhere, "of a later tenant", "cy", 100, "shop")
    assert command("rotate") == 0

    assert "kept for 180 days" in cli("erase", "--older-than", "30d", "--dry-run").stdout
    assert "kept for 180 days" in cli("retire", "billing", "--through", 2).stderr
    assert command("retire", "billing", "--through", 1) == 0  # The row with the period was in this one.
    assert command("erase", "--older-than", "30d", *WHY) == 0
    assert readable(anywhere) == ["young", "of a later tenant"]
    assert command("erase", "--subject", "bo", *WHY) == 0
    assert readable(anywhere) == ["of a later tenant"]

    assert "--shorten" in cli("retention", "--at-least", "90d").stderr
    assert command("retention", "--at-least", "90d", "--shorten", "--namespace", "shop") == 0
    periods = map(json.loads, command("retention", "--json", output=True).splitlines())
    assert [each["days"] for each in periods] == [180, 90]
    assert command("erase", "--older-than", "30d", *WHY) == 0
    assert readable(anywhere) == []


@pytest.mark.parametrize(
    ("rule", "removal", "said"),
    [
        ("hold add --subject anna --reason x", "--subject anna", "broke the legal hold"),
        ("hold add --subject anna --reason x", "--older-than 30d", "broke the legal hold"),
        ("hold add --namespace billing --reason x", "--subject bo", "broke the legal hold"),
        ("retention --at-least 1y", "--older-than 30d", "had to be kept for 366 days"),
    ],
)
def test_verify_reports_an_erasure_that_ignored_the_rules(store, monkeypatch, rule, removal, said):
    pay(store, "held", "anna", 40)
    pay(store, "free", "bo", 40)
    assert command(*rule.split()) == command("rotate") == command("verify") == 0
    with monkeypatch.context() as older_release:
        older_release.setattr("arcaeon_instrument._internal.holds.rows_that_keep", lambda *_: ())
        assert command("erase", *removal.split(), "--by", "careless", *WHY) == 0
    for options in ((), ("--since", "2999-01-01"), (store / "ledgers" / "billing@2.jsonl",)):
        done = cli("verify", *options)
        assert done.returncode == 1 and "an erasure by careless" in done.stdout and said in done.stdout


def test_a_hold_that_is_placed_after_an_erasure_was_planned_stops_it(store):
    pay(store, "held", "anna")
    opened = open_store(store)
    plans = erasing.plans_for(opened, erasing.Selection(["anna"]))
    assert command("hold", "add", "--subject", "anna", *WHY) == 0
    with pytest.raises(InvalidInputError, match="has just got a hold"):
        erasing.carry_out(opened, plans)
    assert readable(store) == ["held"] and len(holds.StoreRules(opened).of("billing").holds) == 1


def test_a_sweep_keeps_the_keys_that_open_the_copies_of_held_calls_that_were_retired(anywhere):
    pay(anywhere, "free", "bo", 41)
    pay(anywhere, "archived", "anna", 40)
    assert command("rotate") == command("retire", "billing", "--through", 1) == 0
    keyring = open_store(anywhere).keyring()
    needed = keyring.keys("billing", date(40))
    assert command("hold", "add", "--subject", "anna", *WHY) == 0

    swept = cli("erase", "--older-than", "30d", *WHY)
    assert swept.returncode == 0
    assert open_store(anywhere).keyring().keys("billing", date(40)) == needed
    assert not open_store(anywhere).keyring().keys("billing", date(41))
    if needed:  # A database without a content key has no data keys.
        assert "days whose keys stay" in swept.stdout


@pytest.mark.parametrize("removal", ["erase --older-than 9d", "erase --subject bo", "erase --call", "retire"])
def test_a_hold_covers_the_calls_of_a_host_without_the_subject_key(anywhere, monkeypatch, removal):
    pay(anywhere, "first", "cy", 50)
    with monkeypatch.context() as keyless:
        keyless.setattr("arcaeon_instrument._internal.ledger.entries.pseudonym", lambda *_: None)
        held = pay(anywhere, "held", ["anna", "bo"], 40)
        pay(anywhere, "free", "bo", 40)
    assert command("rotate") == command("hold", "add", "--subject", "anna", *WHY) == 0

    if removal == "retire":
        assert "under the legal hold" in cli("retire", "billing", "--through", 1).stderr
    elif removal == "erase --call":
        assert "under the legal hold" in cli("erase", "--call", held, *WHY).stderr
    else:
        assert "hold" in cli(*removal.split(), *WHY).stdout
        assert "free" not in readable(anywhere)
    assert "held" in readable(anywhere)


def test_a_sweep_keeps_a_later_decision_on_a_held_call_even_if_its_row_names_nobody(store):
    with earlier(41), Recorder("billing", store=store) as recorder, context(subject="anna"):
        call = recorder.call("pay", {}, via="test")
        call.pause()
    with earlier(40), Recorder("billing", store=store) as recorder:
        recorder.decide(PausedCall(call=call.id), "approved", approver="dora")
    assert command("hold", "add", "--subject", "anna", *WHY) == 0
    assert command("erase", "--older-than", "30d", *WHY) == 0
    assert calls(store)[0]["decision"]["approver"] == "dora"


def test_the_stores_period_outlasts_a_period_for_the_namespace_that_recorded_it(store):
    pay(store, "old", "anna", 200)
    assert command("retention", "--at-least", "180d") == 0
    assert command("retention", "--at-least", "1d", "--shorten", "--namespace", "billing") == 0
    pay(store, "of a later tenant", "cy", 100, "shop")
    assert command("erase", "--older-than", "30d", *WHY) == 0
    assert readable(store) == ["of a later tenant"]

    with earlier(-3):
        assert command("rotate") == command("retire", "billing", "--through", 1) == 0
    periods = map(json.loads, command("retention", "--json", output=True).splitlines())
    assert [each["days"] for each in periods] == [1, 180]
