"""FORWARDING."""

from arcaeon_instrument.ledger.lines import CheckpointRecord as CheckpointRecord  # noqa: F401
from arcaeon_instrument.ledger.lines import TAIL_BYTES as TAIL_BYTES  # noqa: F401
from arcaeon_instrument.ledger.lines import is_holed_record as is_holed_record  # noqa: F401
from arcaeon_instrument.ledger.lines import newest_signed as newest_signed  # noqa: F401
from arcaeon_instrument.ledger.lines import parse_record as parse_record  # noqa: F401
from arcaeon_instrument.ledger.lines import records_in as records_in  # noqa: F401
from arcaeon_instrument.ledger.lines import tail_digest as tail_digest  # noqa: F401

__all__ = ["CheckpointRecord", "TAIL_BYTES", "is_holed_record", "newest_signed", "parse_record", "records_in", "tail_digest"]
