"""The walk's fast path gives exactly the verdict of the careful one, which uses Python's own parser."""

import json
import random
import re
from unittest import mock

import pytest
from helpers import ledger_of, record

from arcaeon_instrument._internal.ledger.chain import GENESIS, ChainWalk, link, seal, unsealed
from arcaeon_instrument._internal.ledger.lines import row_in

SEAL_BYTES = len(', "chain": ""}') + 32
NUMBERS = b"-0 00 01 +1 1.0 1. 1e2 1E2 1_0 0x1 -1 NaN true null".split() + [b"9" * n for n in (18, 19, 5000)]
NUMBERS += [b"3e-06", b"3e-6", b"0.000003", b"1e+16", b"1e16", b"1e999", b'{"a": 3e-06, "a": 3e-06}']
ESCAPES = [*rb"\u0061 \u003a \/ \" \\ \n \ud800 \x \u00e9".split(), b"\\"]
RAW = [
    b"\t",
    b"\0",
    b"\r",
    b"\x7f",
    b"\xff",
    b"\xed\xa0\x80",
    "é".encode(),
    b'"',
    b": ",
    b'", "op": "',
    b"{[",
]


def replacing(pattern, *choices):
    def change(line, rng):
        found = rng.choice(list(re.finditer(pattern, line)))
        return line[: found.start()] + rng.choice(choices) + line[found.end() :]

    return change


def a_key_twice(line, rng):
    member = rng.choice(list(re.finditer(rb'("\w+": )("[^"]*"|\d+)', line)))
    return (
        line[: member.start()] + member[1] + rng.choice([member[2], b'"x"']) + b", " + line[member.start() :]
    )


def keys_swapped(line, rng):
    one, other = rng.sample(re.findall(rb'"\w+": ', line[:-SEAL_BYTES]), 2)
    return re.sub(one + b"|" + other, lambda found: other if found[0] == one else one, line)


def reordered(line, rng):
    *members, chain = json.loads(line).items()
    rng.shuffle(members)
    members.insert(rng.choice([0, len(members)]), chain)
    return json.dumps(dict(members)).encode()


CHANGES = {
    "byte changed": replacing(rb".", *(bytes([n]) for n in range(256))),
    "byte removed": replacing(rb".", b""),
    "key twice": a_key_twice,
    "key renamed": replacing(rb'"\w+": ', b'"op": ', b'"chain": ', b'"zz": ', b'"": '),
    "keys swapped": keys_swapped,
    "key order": reordered,
    "space added": replacing(rb"^|$|(?<=[,:{])", b" ", b"\t", b"\r", b"\n", b"\xef\xbb\xbf"),
    "space removed": replacing(rb" ", b""),
    "escape": replacing(rb'(?<=: ")', *ESCAPES),
    "raw text": replacing(rb'(?<=: ")', *RAW),
    "number": replacing(rb"(?<=: )\d+", *NUMBERS),
    "other type": replacing(rb'(?<=: )"[^"]*"', b"1", b"null", b"[]", b'{"b": 1, "a": 2}'),
    "chain in capitals": lambda line, _: line[:-34] + line[-34:].upper(),
    "text after": lambda line, rng: line + rng.choice([b"}", b"x", line]),
}


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    store = tmp_path_factory.mktemp("rows") / "store"
    record(store, 10)
    return ledger_of(store).read_bytes().splitlines()[:-1]  # Without the `key` row, the last row is a call's.


def agreed(lines, *, end=b"\n", chunk=1 << 20, strict=False):
    """Return the verdict on these lines, after checking that both paths give it."""
    data = b"\n".join(lines) + end
    chunks = [data[at : at + chunk] for at in range(0, len(data), chunk)]
    fast, slow = (ChainWalk(lambda: chunks, strict=strict) for _ in range(2))
    never = {name: lambda *_: None for name in ("_rows_if_sealed", "_row_if_sound")}
    with mock.patch.multiple("arcaeon_instrument._internal.ledger.chain", **never):
        list(slow)
    assert fast.finish() == slow.result()
    assert (fast.chain, fast.line, fast.last_break) == (slow.chain, slow.line, slow.last_break)
    return slow.result()


def as_written(line):
    return line[:-SEAL_BYTES] + b"}"


def as_read(line):
    return unsealed(row_in(line) or {})


def rechained(lines, body_of, start=0):
    """Compute the chain values again from line `start`, as a forger would."""
    done = lines[:start]
    chain = json.loads(lines[start - 1])["chain"] if start else GENESIS
    for line in lines[start:]:
        chain = link(chain, body_of(line))
        done.append(re.sub(rb'(?<="chain": ")[0-9a-f]{32}', chain.encode(), line))
    return done


def test_sound_rows_take_a_fast_path(lines):
    cheap_run, _ = seal(json.loads(lines[-1])["chain"], b'{"cost": 3e-06}')
    with mock.patch("arcaeon_instrument._internal.ledger.chain._row_if_sound", side_effect=AssertionError):
        assert ChainWalk(lambda: [b"\n".join([*lines, cheap_run])]).finish().ok
    shuffled = [reordered(line, random.Random(1)) for line in lines]
    with mock.patch.object(ChainWalk, "_judge", side_effect=AssertionError):
        assert ChainWalk(lambda: [b"\n".join(shuffled) + b"\n"]).finish().ok


@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_row_has_one_verdict(lines, kind):
    rng = random.Random(kind)
    for _ in range(15):
        at = rng.randrange(1, len(lines))
        changed = lines[:]
        changed[at] = CHANGES[kind](lines[at], rng)
        for each in (changed, rechained(changed, as_written, at), rechained(changed, as_read, at)):
            agreed(each, chunk=rng.choice([300, 1 << 20]), strict=rng.random() < 0.3)


@pytest.mark.parametrize(
    "spelling", NUMBERS + [b'"%s"' % each for each in ESCAPES + RAW], ids=lambda s: s[:20]
)
def test_a_value_hashed_as_written_passes_only_in_its_canonical_spelling(lines, spelling):
    member = rb'(?<="tool": )"count"' if spelling.startswith(b'"') else rb'(?<="content_length": )\d+'
    changed, count = re.subn(member, lambda _: spelling, lines[-1])
    result = agreed(rechained([*lines[:-1], changed], as_written, len(lines) - 1))
    assert count == 1 and result.ok is (as_read(changed) == as_written(changed))


@pytest.mark.parametrize(
    "bodies",
    [
        [b"{}"],
        [b'{"chain": "twice"}'],
        [b'{"a": 1}, {"b": 2}'],
        [b'{"a": {"b": 1}', b'"c": 2}'],
        [b'{"a": 1}', b' {"b": 2}'],
        [b'{"a": %b}' % (b"[" * 256 + b"]" * 256)],
    ],
)
def test_a_chain_value_does_not_make_a_row_of_any_text(bodies):
    chain, sealed = GENESIS, []
    for body in bodies:
        line, chain = seal(chain, body)
        sealed.append(line[:-1])
    assert agreed(sealed).ok is False


def test_rows_swapped_removed_or_repeated_are_a_break(lines):
    for at in range(1, len(lines) - 2, 3):
        before, (one, two), after = lines[:at], lines[at : at + 2], lines[at + 2 :]
        for middle in ([two, one], [two], [one, one, two]):
            assert agreed(before + middle + after).first_break.endswith("chain mismatch")


def test_an_end_that_is_cut_anywhere_has_one_verdict(lines):
    assert agreed(lines, end=b"").ok
    for length in range(1, len(lines[-1]), 17):
        assert agreed([*lines[:-1], lines[-1][:length]], end=b"").ok is None
