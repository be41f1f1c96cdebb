"""After one or two changes without the signing key, a check passes only if the calls read as before.

Each test runs every checker on the same changed input. `forgeries.py` has the changes.
"""

import json
import shutil
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from random import Random
from zipfile import ZipFile

import forgeries
import msgspec
import pytest
from browser import open_page, state_of
from databases import Server, sql
from helpers import calls, command
from witnesses import LenientWitness

from arcaeon_instrument import ArcaeonError, verify_proof
from arcaeon_instrument._internal.cli.output import exit_code
from arcaeon_instrument._internal.packs.check import ExcerptCheck, check_pack
from arcaeon_instrument._internal.packs.excerpt import Excerpt, rendered
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.verify.proofs import AnchorTrust
from arcaeon_instrument._internal.verify.results import worst

USUAL = ("--trust", "trust", "--witness", "trust")
STRICTEST = (*USUAL, "--strict", "--require", "signed,witnessed,complete")
# This orders the exit codes from the most lenient to the strictest.
SEVERITY = {0: 0, 3: 1, 1: 2}
PACK = ("pack", "--subject", "x", "--all-namespaces", "--complete", "--trust", "trust", "--out", "pack.zip")


@pytest.fixture
def fill(monkeypatch):
    """Returns a function that fills a store, and then takes the signing key away."""
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)

    def fill(store):
        forgeries.fill_store(store, witness)
        monkeypatch.delenv("ARCAEON_SIGNING_KEY")
        assert command("verify", "--store", store, *STRICTEST) == 0

    with LenientWitness() as witness:
        yield fill


def reading_of(store):
    """Returns every call with its content, and the calls that three narrower searches find."""
    try:
        narrower = [
            calls(store, **wanted) for wanted in ({"subject": "x"}, {"tool": "pay"}, {"status": "ok"})
        ]
        return calls(store), [[call["call"] for call in found] for found in narrower]
    except ArcaeonError as error:
        return [], error


def judge_store(store, before, about):
    """Runs every checker of a store, and returns the exit code of the strictest."""
    strictest, usual = (command("verify", "--store", store, *options) for options in (STRICTEST, USUAL))
    after = reading_of(store)
    assert strictest != 0 or after == before, about
    assert SEVERITY[strictest] >= SEVERITY[usual], about
    # The usual check allows new rows that are not signed yet. Those must change nothing that was there.
    assert usual != 0 or all(call in after[0] for call in before[0]), about
    is_packed = (
        command("pack", "--store", store, "--subject", "x", "--all-namespaces", "--out", "pack.zip") == 0
    )
    of_pack = command("verify-proof", "pack.zip", "--trust", "trust") if is_packed else 1
    of_report = command("report", "--store", store, "--subject", "x", "--trust", "trust", "--out", "r.html")
    # A report with no calls says so and exits with 0, as `log` does. A pack with none proves nothing.
    assert SEVERITY[of_report] >= SEVERITY[of_pack] or not calls(store, subject="x"), about
    return strictest


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 150), marks=pytest.mark.extended)])
def test_a_folder(fill, store, seeds):
    fill(store)
    before, codes = reading_of(store), Counter()
    # These are the calls that the second generation holds: it began after the first day's calls.
    newer = [call for call in before[0] if call["namespace"] == "billing"][5:]
    changes = [*forgeries.STORE_CHANGES, forgeries.edit_the_keyring]
    for seed in seeds:
        changed = shutil.copytree(store, f"changed-{seed}")
        made = forgeries.apply_some(changes, forgeries.Folder(changed), Random(seed))
        codes[judge_store(changed, before, (seed, made))] += 1
        one_file = Path(changed, "ledgers", "billing@2.jsonl")
        if command("verify", one_file, *USUAL) == 0:
            shown = command("log", "--store", changed, "--full", output=True)
            assert all(call in list(map(json.loads, shown.splitlines())) for call in newer), (seed, made)
        shutil.rmtree(changed)
    # Some changes alter no call, such as a blank line. So the rule above was really put to the test.
    assert codes[1] > len(seeds) * 2 / 3
    assert codes[0] > 0 or len(seeds) < 100


@pytest.mark.extended
def test_a_database(fill):
    changes = [*forgeries.STORE_CHANGES, *[forgeries.edit_a_search_column] * 3]
    with Server() as server:
        original = server.new_database()
        fill(original)
        before, codes = reading_of(original), Counter()
        name = original.rpartition("/")[2]
        # Only a database that nobody is connected to can be copied.
        sql(server.url(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        sql(server.url(), "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", name)
        for seed in range(80):
            sql(server.url(), f"CREATE DATABASE changed{seed} TEMPLATE {name}")
            changed = server.url(f"changed{seed}")
            made = forgeries.apply_some(changes, forgeries.Database(changed), Random(seed))
            codes[judge_store(changed, before, (seed, made))] += 1
            sql(server.url(), f"DROP DATABASE changed{seed} WITH (FORCE)")
    assert codes[0] > 0 and codes[1] > 50


def forged_packs(store, count):
    """Yields the calls of the true pack, and then each forged pack after writing it to `forged.zip`."""
    assert command(*PACK, "--store", store) == 0
    with ZipFile("pack.zip") as true_pack:
        files = {name: true_pack.read(name) for name in true_pack.namelist()}
    for seed in range(count):
        pack = forgeries.Pack(msgspec.json.decode(files["evidence.json"], type=Excerpt), dict(files))
        before = calls_in(pack.excerpt)
        made = forgeries.apply_some(forgeries.PACK_CHANGES, pack, Random(seed)) if seed else []
        pack.files |= {
            "evidence.json": msgspec.json.encode(pack.excerpt),
            "report.html": rendered(pack.excerpt),
        }
        with ZipFile("forged.zip", "w") as forged:
            for name, data in pack.files.items():
                forged.writestr(name, data)
        yield pack, calls_in(pack.excerpt) == before, (seed, made)


def calls_in(excerpt):
    rows = ((ledger.name, each) for ledger in excerpt.ledgers for each in ledger.rows if '"call"' in each.row)
    return sorted((name, each.position, each.row, str(each.envelope)) for name, each in rows)


def test_a_pack_and_the_standalone_script(fill, store):
    fill(store)
    codes = Counter()
    for pack, is_unchanged, about in forged_packs(store, 400):
        strictest = command("verify-proof", "forged.zip", "--trust", "trust", "--complete")
        assert strictest != 0 or is_unchanged, about
        codes[strictest] += 1
        # The script has no trust file and checks no signature, so it is compared on everything else.
        with open("forged.zip", "rb") as file:
            checks, _ = check_pack(file, None, AnchorTrust(), must_be_complete=False)
        ours = exit_code(worst(check.ok for check in checks if not check.what.startswith("whose key")))
        with redirect_stdout(StringIO()):
            standalone = verify_proof.main(["forged.zip"])
        assert pack.touches_signatures or SEVERITY[standalone] >= SEVERITY[ours], about
        assert about[1] or standalone == strictest == 0
    assert min(codes[0], codes[1], codes[3]) > 10


@pytest.mark.extended
def test_the_report_page(fill, store):
    fill(store)
    trust, states = TrustFile.read("trust"), Counter()
    with open_page() as page:
        for pack, _, about in forged_packs(store, 150):
            Path("report.html").write_bytes(pack.files["report.html"])
            # The page says that it checks neither completeness nor the day seals, which leaves the excerpt.
            ours = exit_code(worst(check.ok for check in ExcerptCheck(pack.excerpt, trust).checks()))
            state = state_of(page)
            assert ["good", "doubt", "bad"].index(state) >= SEVERITY[ours], about
            assert about[1] or state == "good"
            states[state] += 1
    assert min(states["good"], states["doubt"], states["bad"]) > 10
