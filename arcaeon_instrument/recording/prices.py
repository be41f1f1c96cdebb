"""A price table that the user supplies. No prices are built in, since they would be out of date."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from arcaeon_instrument.errors import InvalidInputError

PriceTable = str | os.PathLike[str] | Mapping[str, Mapping[str, float]]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Price(msgspec.Struct, forbid_unknown_fields=True):
    """For a million tokens. Cached ones cost as other input does, unless they have a price."""

    input: _Amount
    output: _Amount
    cache_read: _Amount | None = None
    cache_creation: _Amount | None = None

    def of(self, usage: Mapping[str, Any]) -> float:
        total = usage.get("input_tokens", 0) * self.input + usage.get("output_tokens", 0) * self.output
        for kind, price in (("cache_read", self.cache_read), ("cache_creation", self.cache_creation)):
            if price is not None:
                total += ((usage.get("input_token_details") or {}).get(kind) or 0) * (price - self.input)
        return float(total / 1e6)


def read_prices(table: PriceTable | None) -> dict[str, Price]:
    try:
        given = (
            table
            if table is None or isinstance(table, Mapping)
            else tomllib.loads(Path(table).read_text("utf-8-sig"))
        )
        return msgspec.convert(given or {}, dict[str, Price])
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        hint = (
            'each model is a table with `input` and `output`, and a name with a dot needs quotes: ["gpt-4.1"]'
        )
        raise InvalidInputError(f"the price table cannot be used ({error}); {hint}") from None
