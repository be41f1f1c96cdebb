"""From what a user names to a witness."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError
from arcaeon_instrument.proof.witnesses.hosted import HostedWitness
from arcaeon_instrument.proof.witnesses.pin_file import WitnessStore
from arcaeon_instrument.proof.witnesses.protocol import Witness
from arcaeon_instrument.proof.witnesses.quorum import WitnessQuorum

Named = str | os.PathLike[str] | Witness


def witnesses_named(named: Named | Iterable[Named]) -> list[Witness]:
    each = named if isinstance(named, Iterable) and not isinstance(named, str) else [named]
    return [_witness(one) for one in each]


def _witness(named: object) -> Witness:
    if isinstance(named, WitnessStore | HostedWitness | WitnessQuorum):
        return named
    if not isinstance(named, str | os.PathLike):
        kinds = "a URL, a path, or this package's WitnessStore, HostedWitness or WitnessQuorum"
        raise InvalidTypeError(f"a witness is {kinds}, not {type(named).__module__}.{type(named).__name__}")
    if isinstance(named, str) and re.match(r"\w\w+://", named):
        return HostedWitness(named)
    path = Path(named).expanduser()
    if path.suffix == ".jsonl":
        return WitnessStore(path)
    if not path.is_file():
        raise InvalidInputError(
            f"{path} is not a witness: name an http(s):// URL, a pin file ending in .jsonl, or a policy file"
        )
    return WitnessQuorum(path)
