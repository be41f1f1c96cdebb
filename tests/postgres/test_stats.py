"""`stats` counts exactly the calls that `log` lists."""

import json
import random
from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from days import earlier
from helpers import calls, cli, command

from arcaeon_instrument import Outcome, Recorder, context


@pytest.fixture(params=["folder", pytest.param("database", marks=pytest.mark.extended)])
def filled(request, store):
    """Records seeded calls. Some end in the next generation, after a search has seen them unfinished."""
    location = store
    if request.param == "database":
        location = request.getfixturevalue("url")
    chance, running = random.Random(7), []
    with ExitStack() as stack:
        recorder = stack.enter_context(
            Recorder("billing", store=location, agent_version="2.0", durability="os")
        )
        for _ in range(80):
            values = {
                "namespace": chance.choice(["billing", "shop"]),
                "principal": chance.choice(["ann", 'bö "x"']),
                "subject": chance.choice([None, "a", ["a", "b"]]),
            }
            with context(**values), earlier(chance.randrange(3)):
                tool, model = chance.choice(["pay", "pay_out", "wipe"]), chance.choice([None, "m-1"])
                call = recorder.call(tool, {}, via="test", model=model, remote=True).start()
            status = chance.choice(["ok", "ok", "error", "denied", None])
            if status:
                call.end(Outcome(status, duration_ns=chance.randrange(10**3, 10**9)))
            else:
                running.append(call)
        assert command("stats") == command("rotate") == 0
        for call in running[::2]:
            call.fail("late")
    return location


def counted(*options):
    return list(map(json.loads, command("stats", "--json", *options, output=True).splitlines()))


def day_in_kolkata(call):
    return str(datetime.fromisoformat(call["started"]).astimezone(ZoneInfo("Asia/Kolkata")).date())


def test_every_count_agrees_with_the_log(filled):
    keys = {
        "tool": lambda call: call["tool"],
        "status": lambda call: call["status"],
        "namespace": lambda call: call["namespace"],
        "principal": lambda call: call["authority"]["principal"],
        "model": lambda call: call["model"],
        "agent_version": lambda call: call["agent_version"],
        "day": day_in_kolkata,
    }
    filters = [
        {},
        {"tool": "pay*", "status": ["ok", "unfinished"]},
        {"namespace": "shop", "since": "36h"},
        {"on": ["today", "2 days ago", "today"], "model": "*", "principal": "ann"},
        {"subject": "b"},
    ]
    for wanted in filters:
        listed = calls(filled, tz="Asia/Kolkata", **wanted)
        given = {name: [each] if isinstance(each, str) else each for name, each in wanted.items()}
        options = [f"--{name}={each}" for name, several in given.items() for each in several]
        for by in (["tool"], ["day", "status"], list(keys)):
            groups = counted("--by", ",".join(by), "--tz", "Asia/Kolkata", *options)
            expected = Counter(tuple(keys[key](call) for key in by) for call in listed)
            assert expected and {tuple(map(group.get, by)): group["calls"] for group in groups} == expected

    (total,) = counted("--by", "")
    statuses = Counter(call["status"] for call in calls(filled))
    durations = [call["duration_us"] for call in calls(filled, status=["ok", "error"])]
    assert total == {
        "calls": 80,
        "failed": statuses["error"],
        "denied": statuses["denied"],
        "unfinished": statuses["unfinished"],
        "mean_us": round(sum(durations) / len(durations)),
        "max_us": max(durations),
        "total_us": sum(durations),
    }
    by_subject = {group["subject"]: group["calls"] for group in counted("--by", "subject")}
    assert by_subject == Counter(each for call in calls(filled) for each in call["subjects"] or [None])

    assert command("retire", "billing", "--through", 1) == 0
    after = {
        (each["namespace"], each["status"]): each["calls"] for each in counted("--by", "namespace,status")
    }
    assert after == Counter((call["namespace"], call["status"]) for call in calls(filled))


def test_it_says_where_its_counts_come_from(recorder):
    recorder.call("=cmd\x1b[2J", {}, via="test").succeed()
    table = cli("stats").stdout
    assert table.startswith("Tool ") and r"=cmd\x1b[2J" in table and "from the search index" in table
    sheet = cli("stats", "--csv", "--text", "cmd")
    assert sheet.stdout.splitlines()[1].startswith("\"'=cmd") and "from the rows" in sheet.stderr
    assert "cannot be counted by 'colour'" in cli("stats", "--by", "colour").stderr
