"""Trust files: the keys of the logs and witnesses that a reader trusts, and which witnesses are enough.

The format is that of c2sp.org/tlog-policy. It has four kinds of line:

    log KEY
    witness NAME KEY [URL]
    group NAME THRESHOLD MEMBER...
    quorum NAME
"""

import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument._internal.proof.notes import COSIGNER, LOG, MLDSA_COSIGNER, Key, Note, time_of
from arcaeon_instrument.errors import InvalidInputError

MAX_TRUST_FILE_BYTES = 16 << 20

# C2SP has only one kind of ML-DSA-44 key, and both logs and witnesses use it.
_KINDS_OF_KEY = {"log": (LOG, MLDSA_COSIGNER), "witness": (COSIGNER, MLDSA_COSIGNER)}


class ListedWitness(NamedTuple):
    key: Key
    url: str | None


@dataclass
class TrustFile:
    """A parsed trust file.

    `logs` maps an origin to its keys. `groups` maps a name to a threshold and the members. `quorum` is
    the name of a witness or of a group, or "none".
    """

    logs: dict[str, list[Key]] = field(default_factory=dict)
    witnesses: dict[str, ListedWitness] = field(default_factory=dict)
    groups: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    quorum: str = ""

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "TrustFile":
        source = f"the trust file {path}"
        with Path(path).open(encoding="utf-8-sig") as file:
            try:
                text = file.read(MAX_TRUST_FILE_BYTES + 1)
            except UnicodeDecodeError:
                raise InvalidInputError(f"{source} is not UTF-8") from None
        if len(text) > MAX_TRUST_FILE_BYTES:
            raise InvalidInputError(f"{source} is longer than {MAX_TRUST_FILE_BYTES >> 20} MiB")
        return TrustFile.parse(text, source)

    @staticmethod
    def parse(text: str, source: str = "the trust file") -> "TrustFile":
        """Parse the text of a trust file. `source` names the file in error messages."""
        trust = TrustFile()
        used: set[object] = set()
        for number, line in enumerate(text.split("\n"), 1):
            words = line.split()
            if not words or words[0].startswith("#"):
                continue
            try:
                trust._add_line(words, used)
            except InvalidInputError as error:
                raise InvalidInputError(f"{source}, line {number}: {error}") from None
        if not trust.quorum:
            raise InvalidInputError(f"{source} needs a line `quorum NAME`, or `quorum none`")
        return trust

    @property
    def needs_witnesses(self) -> bool:
        return self.quorum != "none"

    def is_met_by(self, names: Container[str]) -> bool:
        """Return whether the witnesses with these names make a quorum."""
        met = {name for name in self.witnesses if name in names}
        # One pass is enough, because each group is defined after its members.
        for group, (threshold, members) in self.groups.items():
            if len(met.intersection(members)) >= threshold:
                met.add(group)
        return self.quorum in met

    def reached(self, by_witness: Mapping[str, float]) -> float:
        """Return the highest size or time that a quorum of these witnesses has reached, or 0 if none."""
        for level in sorted(by_witness.values(), reverse=True):
            if self.is_met_by({name for name, own in by_witness.items() if own >= level}):
                return level
        return 0

    def cosigners_of(self, note: Note) -> dict[str, int]:
        """Return the name of each listed witness that cosigned the note, with the time at which it did.

        Raises `BadNote` if a signature in the name of a listed witness is false.
        """
        times = {}
        for name, witness in self.witnesses.items():
            if signature := witness.key.signature_on(note):
                times[name] = time_of(signature)
        return times

    def _add_line(self, words: list[str], used: set[object]) -> None:
        """Take in one line. `used` collects the keys and group members, since each may appear only once."""
        match words:
            case ["log", vkey, *url] if len(url) <= 1:
                key = _parse_key(vkey, "log", used)
                self.logs.setdefault(key.name, []).append(key)
            case ["witness", name, vkey, *url] if len(url) <= 1:
                key = _parse_key(vkey, "witness", used)
                self.witnesses[self._new_name(name)] = ListedWitness(key, url[0] if url else None)
            case ["group", name, threshold, *members] if members:
                for member in members:
                    _use_once(self._known_name(member), used, f"{member} is a member twice")
                choices = {"any": 1, "all": len(members)} | {str(n): n for n in range(1, len(members) + 1)}
                if threshold not in choices:
                    raise InvalidInputError(f"the threshold must be `all`, `any`, or 1 to {len(members)}")
                self.groups[self._new_name(name)] = (choices[threshold], members)
            case ["quorum", name]:
                if self.quorum:
                    raise InvalidInputError("there is a quorum line already")
                self.quorum = name if name == "none" else self._known_name(name)
            case _:
                raise InvalidInputError(
                    "expected `log KEY`, `witness NAME KEY [URL]`, `group NAME K MEMBER...` or `quorum NAME`"
                )

    def _new_name(self, name: str) -> str:
        if name == "none" or name in self.witnesses or name in self.groups:
            raise InvalidInputError(f"the name {name} is taken")
        return name

    def _known_name(self, name: str) -> str:
        if name not in self.witnesses and name not in self.groups:
            raise InvalidInputError(f"{name} is not defined on an earlier line")
        return name


def _parse_key(vkey: str, role: str, used: set[object]) -> Key:
    key = Key.parse(vkey)
    if key.kind not in _KINDS_OF_KEY[role]:
        raise InvalidInputError(f"that is not a {role}'s key")
    _use_once((role, key.public), used, "that key is listed twice")
    return key


def _use_once(item: object, used: set[object], complaint: str) -> None:
    if item in used:
        raise InvalidInputError(complaint)
    used.add(item)
