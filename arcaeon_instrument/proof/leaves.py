"""Which bytes of a ledger are the leaves of its tree."""

from arcaeon_instrument.ledger.lines import Unterminated, is_torn, without_bom


def leaves_in(lines: list[bytes], *, at_start: bool) -> list[bytes]:
    """For each line its entry, without line end or BOM. That of a blank or torn line is empty."""
    entries = [b"" if line.isspace() else line.removesuffix(b"\r") for line in lines]
    if at_start and lines:
        entries[0] = without_bom(entries[0]) if without_bom(entries[0]).strip() else b""
    if lines and isinstance(lines[-1], Unterminated) and is_torn(entries[-1]):
        entries[-1] = b""
    return entries
