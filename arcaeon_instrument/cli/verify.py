"""`verify`."""

from contextlib import closing
from dataclasses import asdict
from datetime import UTC
from pathlib import Path

import click

from arcaeon_instrument.audit.report import LedgerReport, combined, worst
from arcaeon_instrument.audit.seals import DAYS
from arcaeon_instrument.audit.times import span_of
from arcaeon_instrument.audit.verifier import Verifier
from arcaeon_instrument.cli.output import exit_code, json_option, print_json, store_option, trust_option
from arcaeon_instrument.cli.progress import ProgressLine
from arcaeon_instrument.cli.verdicts import print_reports
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.verdict import VerifyResult
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.proof.witnesses.protocol import Witness
from arcaeon_instrument.store.opening import is_url, open_store


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False))
@store_option
@click.option(
    "--namespace", help="Only this one. For a file outside a store, the name that it is pinned under."
)
@trust_option
@click.option(
    "--witness",
    "named",
    multiple=True,
    metavar="WHERE",
    help="Ask a server's URL, a .jsonl pin file, or a policy's witnesses.",
)
@click.option(
    "--since", metavar="TIME", help="Leave out generations that had ended by then (ISO 8601; UTC by default)."
)
@click.option("--require", metavar="witnessed,complete", default="", help="Count these findings as breaks.")
@click.option("--strict", is_flag=True, help="Count anything that cannot be checked as a break.")
@click.option(
    "--replay",
    is_flag=False,
    flag_value="",
    metavar="[POLICY]",
    help="Judge every call again: under this policy, or else the one in force at its time.",
)
@json_option
def verify(
    paths: tuple[Path, ...],
    store: str | None,
    namespace: str | None,
    trust: Path | None,
    named: tuple[str, ...],
    since: str | None,
    require: str,
    strict: bool,
    replay: str | None,
    as_json: bool,
) -> int:
    """Check ledger files or stores. With no PATHS, check the store."""
    if any(is_url(str(path)) for path in paths):
        raise click.UsageError("give a database as --store")
    witnesses = _witnesses(named)
    policy = (
        Policy.read(trust)
        if trust
        else next((each.policy for each in witnesses if hasattr(each, "policy")), None)
    )
    with closing(ProgressLine()) as progress:
        verifier = Verifier(
            strict, progress, policy, witnesses, namespace, _seconds(since), _required(require)
        )
        reports = [report for path in paths for report in _reports_on(verifier, path)]
        # Files of one store each bring the same report on its seals.
        reports = [each for at, each in enumerate(reports) if each.name != DAYS or each not in reports[:at]]
        if store or not paths:
            reports += verifier.store(open_store(store))
    total = combined(reports)
    said = {**asdict(total), "ledgers": [report.as_json() for report in reports]}
    if not as_json:
        print_reports(reports)
    if replay is not None:
        from arcaeon_instrument.cli.replay import print_replay, replay_in

        replayed = replay_in([*paths, *([store] if store or not paths else [])], namespace, replay)
        said |= {"ok": worst([total.ok, replayed.ok]), "replay": replayed.as_json()}
        if not as_json:
            print_replay(replayed)
    if as_json:
        print_json(said)
    return exit_code(said["ok"])


def _reports_on(verifier: Verifier, path: Path) -> list[LedgerReport]:
    try:
        return verifier.path(path)
    except (InvalidInputError, OSError) as error:  # the other paths are still checked
        return [LedgerReport(str(path), VerifyResult(ok=False), faults=[str(error)])]


def _witnesses(named: tuple[str, ...]) -> list[Witness]:
    if not named:
        return []
    from arcaeon_instrument.proof.witnesses.choosing import witnesses_named  # most checks need no client

    return witnesses_named(named)


def _seconds(since: str | None) -> float | None:
    return span_of(since, UTC)[0].timestamp() if since else None


def _required(require: str) -> set[str]:
    required = set(require.replace(",", " ").split())
    if not required <= {"witnessed", "complete"}:
        raise InvalidInputError(f"--require is {require!r}; it takes witnessed, complete, or both")
    return required
