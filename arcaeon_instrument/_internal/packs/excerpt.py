"""An excerpt is some rows of a store, with their content and the proofs that they are in signed ledgers.

A pack holds one as `evidence.json`. A report is one web page that holds an excerpt, and the code that checks
and shows it.
"""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Literal

import msgspec

from arcaeon_instrument._internal.ledger.entries import envelope_header
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.notes import Checkpoint
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.search.filters import as_patterns
from arcaeon_instrument._internal.verify.proofs import encoded

EVIDENCE, REPORT = "evidence.json", "report.html"
MAX_EXCERPT_BYTES = 256 << 20
ERASED_ID = "[erased]"
OPS_OF_A_CALL = ("tool.start", "tool.end", "tool.context", "decision")
# A complete pack can take only the filters that a verifier can apply to rows without their content.
PROVABLE_FILTERS = {"subject", "namespace", "since", "until"}

_SCRIPTS = ("dom.js", "check.js", "model.js", "timeline.js", "details.js", "lists.js", "view.js")

# This is a row's ledger and its position there. Within a namespace, these sort in the order of writing.
RowPlace = tuple[LedgerName, int]


class ExcerptRow(msgspec.Struct, array_like=True):
    position: int
    row: str
    envelope: str | None


class Seal(msgspec.Struct):
    """Shows that a day's `ledgers_root` holds a checkpoint, and shows nothing of other ledgers."""

    date: str
    salt: str
    position: int
    size: int
    path: list[str]


class RowsProof(msgspec.Struct, omit_defaults=True):
    """Proves all of the excerpt's rows from position `first` up to the size of the checkpoint."""

    checkpoint: str  # This is a signed note. With `seal`, it is only the note's text.
    hashes: list[str]  # These are the roots of the subtrees that hold none of the rows, from left to right.
    first: int = 0
    vkey: str | None = None
    seal: Seal | None = None

    def head(self) -> Checkpoint:
        return Checkpoint.parse(self.checkpoint) if self.seal else Checkpoint.in_note(self.checkpoint)

    def leaves(self, rows: list[ExcerptRow]) -> dict[int, bytes]:
        """Returns the leaf hash of each row that this proof covers, by position."""
        size = self.head().size
        covered = (each for each in rows if self.first <= each.position < size)
        return {each.position: merkle.leaf_hash(encoded(each.row)) for each in covered}


class LedgerExcerpt(msgspec.Struct, omit_defaults=True):
    name: str
    rows: list[ExcerptRow]
    proofs: list[RowsProof]
    # The maker had no content key for the rows at these positions. That explains a doubt, and lifts none.
    encrypted: list[int] = []

    @property
    def member(self) -> str:
        """The name under which a complete pack holds the whole ledger."""
        return f"ledgers/{self.name}.jsonl"


class PageTrust(msgspec.Struct):
    """The trust file that the maker of an excerpt gave, for the page. No verifier believes it."""

    logs: list[str] | None  # This is None if the trust file lists no ledger's key at all.
    # Each group has its name, its threshold and its members. Here and in `quorum`, a key names its witness.
    groups: list[tuple[str, int, list[str]]]
    quorum: str

    @staticmethod
    def of(trust: TrustFile, ledgers: list[LedgerExcerpt]) -> "PageTrust":
        # The key of any other ledger is left out, because its name may show another customer's namespace.
        origins = dict.fromkeys(proof.head().origin for ledger in ledgers for proof in ledger.proofs)
        logs = [str(key) for origin in origins for key in trust.logs.get(origin, ())]
        keys = {name: str(witness.key) for name, witness in trust.witnesses.items()}
        groups = [
            (name, threshold, [keys.get(member, member) for member in members])
            for name, (threshold, members) in trust.groups.items()
        ]
        return PageTrust(logs if trust.logs else None, groups, keys.get(trust.quorum, trust.quorum))


class Excerpt(msgspec.Struct):
    format: Literal["arcaeon-pack/1"]
    made: str
    filters: dict[str, str | list[str]]
    ledgers: list[LedgerExcerpt]
    witnesses: list[str] = []  # These are the witnesses' keys, for the page.
    trust: PageTrust | None = None
    breaks: list[str] = []  # This is what was found broken in the store.
    unrecognised: int = 0  # This counts the things in the store that belonged to no ledger.
    opening: str | None = None  # A complete pack has 32 bytes here for each subject, in hex.
    page: str = ""  # This is the digest of the report's code.
    # These calls do not match the filters. They are here because a call that does match resumes them, or
    # takes its values from them. Each is given as its namespace and its id, with a space between.
    linked: list[str] = []

    def without_erased_ids(self) -> "Excerpt":
        """Returns this excerpt, without the id of any subject in its filters whose content was all erased."""
        rows = [row for ledger in self.ledgers for row in ledger.rows]
        if "subject" not in self.filters or not any('"op": "erased"' in each.row for each in rows):
            return self
        headers = (envelope_header(encoded(each.envelope)) for each in rows if each.envelope)
        named = {subject for header in headers if header for subject in header.subjects}
        subjects = [
            subject if any(any_matches([subject], each) for each in named) else ERASED_ID
            for subject in as_patterns(self.filters["subject"])
        ]
        stated = subjects[0] if len(subjects) == 1 else subjects
        return msgspec.structs.replace(self, filters=self.filters | {"subject": stated})

    def day_files(self) -> set[str]:
        """Returns the names under which a pack may hold the sealed days and their anchors."""
        dates = {proof.seal.date for ledger in self.ledgers for proof in ledger.proofs if proof.seal}
        return {f"days/{date}.{kind}" for date in dates for kind in ("json", "ots", "tsr")}


def page_digest() -> str:
    """Identifies this release's page and companion files, so that a verifier can tell another release's."""
    return sha256("".join(_page_parts().values()).encode() + b"".join(companions().values())).hexdigest()


def companions() -> dict[str, bytes]:
    """Returns the files that are the same in every pack."""
    script = (files("arcaeon_instrument") / "verify_proof.py").read_bytes()
    return {"README.md": _asset("about_the_pack.md").encode(), "verify_proof.py": script}


def rendered(excerpt: Excerpt) -> bytes:
    """Returns the report page."""
    # With every "<" escaped, nothing that was recorded can end the element that holds the data.
    data = msgspec.json.encode(excerpt.without_erased_ids()).replace(b"<", b"\\u003c")
    values = {name: text.encode() for name, text in _page_parts().items()}
    values |= {"data": data, "data_hash": sha256(data).hexdigest().encode()}
    return re.sub(rb"\{\{(\w+)\}\}", lambda found: values[found[1].decode()], values["page"])


@cache
def _page_parts() -> dict[str, str]:
    parts = {
        "page": _asset("page.html"),
        "style": _asset("page.css"),
        "script": "".join(map(_asset, _SCRIPTS)),
    }
    # The page's Content-Security-Policy allows only the style and the script that have these hashes.
    for name in ("style", "script"):
        parts[f"{name}_hash"] = b64encode(sha256(parts[name].encode()).digest()).decode()
    return parts


def _asset(name: str) -> str:
    return (files(__package__) / "page" / name).read_text("utf-8")
