"""Making rows: each one's `chain` commits to its body and to every row before it."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError
from arcaeon_instrument.ledger import canonical
from arcaeon_instrument.ledger.canonical import Row

GENESIS = "genesis"
_CHAIN_FIELD_BYTES = len(', "chain": ""') + 32


def link(previous: str, body: bytes) -> str:
    """The first 128 bits of SHA-256 over the previous chain value and this body."""
    return sha256(previous.encode("utf-8", "surrogatepass") + body).hexdigest()[:32]


def seal(previous: str, body: bytes) -> tuple[bytes, str]:
    """The line to append, which is `body` with `chain` as its last key, and that chain value."""
    chain = link(previous, body)
    return body[:-1] + f', "chain": "{chain}"}}\n'.encode(), chain


def unsealed(row: Row) -> bytes:
    """The body of a row that was read from a ledger."""
    return canonical.chain_body({key: value for key, value in row.items() if key != "chain"})


def body_of_record(record: Mapping[Any, Any]) -> bytes:
    """The body of a caller's record. Whatever would not verify when read back is refused."""
    if "chain" in record:
        raise InvalidInputError("the key 'chain' belongs to the ledger; give yours another name")
    try:
        # Read back before sorting: 10 sorts after 2, but "10" before "2".
        body = canonical.chain_body(canonical.parse(_as_json(record)))
    except canonical.UnreadableJSON as error:
        raise InvalidInputError(f"the record cannot be a row: {error}") from None
    if len(body) + _CHAIN_FIELD_BYTES > canonical.MAX_ROW_BYTES:
        raise InvalidInputError("the record is too long for a row; bind it as an artefact")
    return body


def _as_json(record: Mapping[Any, Any]) -> bytes:
    try:
        return json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
    except TypeError as error:
        raise InvalidTypeError(f"the record is not JSON: {error}") from None
    except UnicodeEncodeError:
        raise InvalidInputError("the record holds a lone surrogate, which UTF-8 cannot store") from None
    except RecursionError:
        raise InvalidInputError(f"the record is nested deeper than {canonical.MAX_DEPTH} levels") from None
    except ValueError as error:
        cause = "NaN and Infinity are not JSON" if "float" in str(error) else error
        raise InvalidInputError(f"the record cannot be a row: {cause}") from None
