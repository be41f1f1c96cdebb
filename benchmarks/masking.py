"""How much masking catches, and how much it damages. `docs/secrets.md` has the figures and the method."""

import json
import random
import string
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import masking_clean_text
import masking_keys
from masking_tool_output import HELD_OUT, TUNED, Call, Lab, Source, open_lab
from timing import report

from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data


def run(folder: Path) -> None:
    with open_lab(folder) as lab:
        planted_secrets("tuned on", TUNED, lab)
        planted_secrets("held out", HELD_OUT, lab)
    for held_out in (False, True):
        clean_text(held_out=held_out)
    if find_spec("kingfisher_sdk"):
        provider_keys()
    else:
        print("Providers' keys were left out. For them, install benchmarks/masking.txt.")


def _secrets(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield one made-up secret of each style. None of them has a shape that gives it away."""
    letters = string.ascii_letters + string.digits
    yield "letters and digits", "".join(rng.choices(letters, k=20))
    yield "hex", rng.randbytes(16).hex()
    yield "with symbols", "".join(rng.choices(letters, k=4) + rng.choices(letters + "!@%^&*+_-" * 2, k=12))
    yield (
        "a word and a number",
        rng.choice(["Sunshine", "dragon", "Marmalade"]) + str(rng.randrange(10, 9999)),
    )
    yield "lower-case words", "".join(rng.sample(["plum", "otter", "violin", "maple"], 2))


def planted_secrets(title: str, sources: dict[str, Source], lab: Lab) -> None:
    """A secret counts as masked only if no six characters of it in a row are left anywhere in the call."""
    planted: Counter[str] = Counter()
    missed: dict[str, list[str]] = {}
    for name, source in sources.items():
        for style, secret in _secrets(random.Random(name)):
            try:
                made = source(lab, secret)
            except ImportError as error:
                print(f"  Left out, because {error.name} is not installed: {name}")
                break
            call = made if isinstance(made, Call) else Call({}, made)
            secret = call.secret or secret
            if secret not in str(call.result):
                print(f"  Left out, because the secret is not in its output: {name}, {style}")
                continue
            masker = Masker(BUILT_IN)
            envelope_data({"arguments": call.arguments}, masker, content=True)
            kept = str(json.loads(envelope_data({"result": call.result}, masker, content=True)))
            planted[name] += 1
            if any(secret[at : at + 6] in kept for at in range(len(secret) - 5)):
                missed.setdefault(name, []).append(style)
    total = planted.total()
    caught = total - sum(map(len, missed.values()))
    print(f"Planted secrets, {title}: {caught} of {total} masked, in {len(planted)} sources")
    for name, styles in missed.items():
        print(f"  Missed in {name}: {', '.join(styles)}")


def clean_text(*, held_out: bool) -> None:
    lines: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    for kind, _, text in masking_clean_text.texts(held_out=held_out):
        lines[kind] += text.count("\n")
        changed[kind] += len(masking_clean_text.changed_lines(text))
    if not lines:
        print("The held-out text was left out. For it, see benchmarks/masking_held_out.txt.")
        return
    print(
        f"Clean text, {'held out' if held_out else 'tuned on'}: {changed.total()} of {lines.total():,} lines"
    )
    print("  " + " | ".join(f"{kind} {changed[kind]} of {lines[kind]:,}" for kind in lines))
    rate = 20_000 * changed.total() / lines.total()
    report("changed lines in 20,000", rate, "below 1", rate < 1)


def provider_keys() -> None:
    kinds = dict(masking_keys.kinds(seed=2))
    missed = []
    for name, keys in kinds.items():
        caught = sum(_is_gone(key, Masker(BUILT_IN).text(masking_keys.SENTENCE.format(key))) for key in keys)
        if caught < masking_keys.ENOUGH:
            missed.append(name.partition(".")[2])
    print(f"Providers' keys: {len(kinds) - len(missed)} of {len(kinds)} kinds. Missed: {', '.join(missed)}")
    share = 100 - 100 * len(missed) / len(kinds)
    report("per cent of kinds", share, "at least 85", share >= 85)


def _is_gone(key: str, kept: str) -> bool:
    return not any(key[at : at + 10] in kept for at in range(len(key) - 9))
