"""A C2SP trust policy (c2sp.org/tlog-policy): the keys of logs and witnesses, and which witnesses suffice."""

import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.proof.notes import COSIGNER, LOG, Key, Note, time_of

MAX_POLICY_BYTES = 16 << 20


class ListedWitness(NamedTuple):
    key: Key
    url: str | None


@dataclass
class Policy:
    logs: dict[str, list[Key]] = field(default_factory=dict)  # by origin
    witnesses: dict[str, ListedWitness] = field(default_factory=dict)
    groups: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    quorum: str = ""  # a witness, a group, or "none"

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Policy":
        with Path(path).open(encoding="utf-8-sig") as file:
            try:
                text = file.read(MAX_POLICY_BYTES + 1)
            except UnicodeDecodeError:
                raise InvalidInputError(f"the policy {path} is not UTF-8") from None
        if len(text) > MAX_POLICY_BYTES:
            raise InvalidInputError(f"the policy {path} is longer than {MAX_POLICY_BYTES >> 20} MiB")
        return Policy.parse(text, str(path))

    @staticmethod
    def parse(text: str, source: str = "the policy") -> "Policy":
        policy = Policy()
        used: set[object] = set()
        for number, line in enumerate(text.split("\n"), 1):
            if (words := line.split()) and not words[0].startswith("#"):
                try:
                    policy._add(words, used)
                except InvalidInputError as error:
                    raise InvalidInputError(f"{source}, line {number}: {error}") from None
        if not policy.quorum:
            raise InvalidInputError(f"{source} needs a line `quorum NAME`, or `quorum none`")
        return policy

    @property
    def needs_witnesses(self) -> bool:
        return self.quorum != "none"

    def is_met_by(self, names: Container[str]) -> bool:
        met = {name for name in self.witnesses if name in names}
        for group, (needed, members) in self.groups.items():  # each comes after its members
            if len(met.intersection(members)) >= needed:
                met.add(group)
        return self.quorum in met

    def reached(self, by_witness: Mapping[str, float]) -> float:
        """The highest size, or time, that a quorum of these witnesses has reached. 0 if there is none."""
        for level in sorted(by_witness.values(), reverse=True):
            if self.is_met_by({name for name, own in by_witness.items() if own >= level}):
                return level
        return 0

    def cosigners_of(self, note: Note) -> dict[str, int]:
        """Each witness that cosigned the note, and when. Raises if a signature in such a name is false."""
        found = ((name, witness.key.signature_on(note)) for name, witness in self.witnesses.items())
        return {name: time_of(signature) for name, signature in found if signature}

    def _add(self, words: list[str], used: set[object]) -> None:
        match words:
            case ["log", vkey, *url] if len(url) <= 1:
                key = _key(vkey, LOG, used)
                self.logs.setdefault(key.name, []).append(key)
            case ["witness", name, vkey, *url] if len(url) <= 1:
                self.witnesses[self._new(name)] = ListedWitness(
                    _key(vkey, COSIGNER, used), next(iter(url), None)
                )
            case ["group", name, threshold, *members] if members:
                for member in members:
                    _once(self._known(member), used, f"{member} is a member twice")
                choices = {"any": 1, "all": len(members)} | {str(n): n for n in range(1, len(members) + 1)}
                if threshold not in choices:
                    raise InvalidInputError(f"the threshold is `all`, `any`, or 1 to {len(members)}")
                self.groups[self._new(name)] = (choices[threshold], members)
            case ["quorum", name]:
                if self.quorum:
                    raise InvalidInputError("there is a quorum line already")
                self.quorum = name if name == "none" else self._known(name)
            case _:
                raise InvalidInputError(
                    "expected `log KEY`, `witness NAME KEY [URL]`, `group NAME K MEMBER...` or `quorum NAME`"
                )

    def _new(self, name: str) -> str:
        if name == "none" or name in self.witnesses or name in self.groups:
            raise InvalidInputError(f"the name {name} is taken")
        return name

    def _known(self, name: str) -> str:
        if name not in self.witnesses and name not in self.groups:
            raise InvalidInputError(f"{name} is not defined on an earlier line")
        return name


def _key(vkey: str, kind: int, used: set[object]) -> Key:
    key = Key.parse(vkey)
    if key.kind != kind:
        raise InvalidInputError(f"that is not a {'log' if kind == LOG else 'witness'}'s key")
    _once((kind, key.public), used, "that key is listed twice")
    return key


def _once(item: object, used: set[object], otherwise: str) -> None:
    if item in used:
        raise InvalidInputError(otherwise)
    used.add(item)
