"""`verify`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from arcaeon_instrument.audit.report import LedgerReport, combined
from arcaeon_instrument.audit.verifier import Verifier
from arcaeon_instrument.cli.output import exit_code, json_option, print_json, store_option
from arcaeon_instrument.cli.progress import ProgressLine
from arcaeon_instrument.cli.verdicts import print_reports
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.verdict import VerifyResult
from arcaeon_instrument.store.folder import open_store


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False))
@store_option
@click.option("--strict", is_flag=True, help="Count anything that cannot be checked as a break.")
@json_option
def verify(paths: tuple[Path, ...], store: str | None, strict: bool, as_json: bool) -> int:
    """Check ledger files or stores. With no PATHS, check the store."""
    with closing(ProgressLine()) as progress:
        verifier = Verifier(strict, progress)
        reports = [report for path in paths for report in _reports_on(verifier, path)]
        if store or not paths:
            reports += verifier.store(open_store(store))
    total = combined(reports)
    if as_json:
        print_json({**asdict(total), "ledgers": [report.as_json() for report in reports]})
    else:
        print_reports(reports)
    return exit_code(total.ok)


def _reports_on(verifier: Verifier, path: Path) -> list[LedgerReport]:
    try:
        return verifier.path(path)
    except (InvalidInputError, OSError) as error:  # the other paths are still checked
        return [LedgerReport(str(path), VerifyResult(ok=False), faults=[str(error)])]
