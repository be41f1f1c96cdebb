"""Providers' keys and JWTs, which are known by how they start."""

import re
from collections.abc import Iterator

from arcaeon_instrument.masking.marks import Places, matches_at, starts_of
from arcaeon_instrument.masking.text import Found

_PREFIXES_AND_RESTS = (
    ("sk-proj- sk-ant- sk-svcacct- sk-admin- sk-or- sk-lf- sk-live- sk-test-", r"[\w-]{12,}+"),
    ("sk-", r"(?=[\w-]{0,40}?[A-Za-z0-9]{16})[\w-]{17,}+"),
    ("sk_ rk_", r"(?:live|test|prod)_\w{12,}+"),
    ("sk_", r"[A-Za-z0-9]{32,}+"),
    ("whsec_", r"[\w+/=]{16,}+"),
    ("AKIA ASIA ABIA ACCA", r"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("ghp_ gho_ ghu_ ghs_ ghr_", r"[A-Za-z0-9]{20,}+"),
    ("github_pat_", r"\w{20,}+"),
    ("glpat- glrt- gldt- glptt-", r"[\w.-]{16,}+"),
    ("xox", r"[a-z](?:\.xox[a-z])?-[\w-]{10,}+"),
    ("xapp-", r"[0-9]-[\w-]{10,}+"),
    ("AIza", r"[\w-]{30,}+"),
    ("ya29.", r"[\w.-]{20,}+"),
    ("hf_ gsk_ r8_ npm_ ntn_ secret_ shpat_ shpss_ shpca_ sbp_ lin_api_", r"[A-Za-z0-9]{28,}+"),
    ("dop_v1_ doo_v1_ dor_v1_ xai- pplx- tvly- tvly-dev- tvly-prod- fc- key-", r"[A-Za-z0-9]{28,}+"),
    ("GOCSPX- lsv2_pt_ lsv2_sk_ pcsk_ sb_secret_ glsa_ sntrys_", r"[\w-]{20,}+"),
    ("pypi-AgE nvapi- dckr_pat_ hvs. hvb. sq0atp- sq0csp- ATATT3 AGE-SECRET-KEY-1", r"[\w=-]{20,}+"),
    ("SG.", r"[\w-]{16,32}\.[\w-]{16,}+"),
    (" ".join(f"SK{digit}" for digit in "0123456789abcdef"), r"[0-9a-f]{31}(?![A-Za-z0-9])"),
    ("dapi", r"[0-9a-f]{32}"),
)
_ANY_KEY = "|".join(
    f"(?:{'|'.join(map(re.escape, prefixes.split()))}){rest}" for prefixes, rest in _PREFIXES_AND_RESTS
)
# A key starts a word, or follows an escape such as \n or %3D.
_KEY = re.compile(
    rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
    rb"(?:(?P<jwt>eyJ[\w-]{8,}+(?:\.[\w-]*+){2,4})|(?P<other>eyJ[\w-]*+)|(?P<api_key>"
    + _ANY_KEY.encode()
    + b"))"
)

KEY_MARKS = frozenset(
    {b"eyj", *(each.lower().encode() for prefixes, _ in _PREFIXES_AND_RESTS for each in prefixes.split())}
)


def find_keys(text: bytes, places: Places) -> Iterator[Found]:
    for match in matches_at(starts_of(KEY_MARKS, places), _KEY, text):
        if match.lastgroup != "other":
            yield Found(*match.span(), match.lastgroup or "")
