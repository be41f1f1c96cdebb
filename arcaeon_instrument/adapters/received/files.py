"""Saved OTLP/JSON: documents one after another, each on a line or laid out over many."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import IO

from arcaeon_instrument.adapters.received.otlp import Batch
from arcaeon_instrument.adapters.received.otlp_json import spans_in_json
from arcaeon_instrument.errors import InvalidInputError

MAX_DOCUMENT_CHARACTERS = 256 << 20

_BETWEEN_DOCUMENTS = re.compile(r"(?<=\}\n)(?=\s*+\{)")  # inside one, there would be a comma
_AT_A_BYTE = re.compile(r" \(byte (\d+)\)$")


def batches_in(file: IO[str]) -> Iterator[Batch | str]:
    """Each document's spans, or what is wrong with it. A bad line does not cost the others."""
    lines = enumerate(iter(partial(file.readline, MAX_DOCUMENT_CHARACTERS + 1), ""), 1)
    written = ((number, line) for number, line in lines if line.strip())
    number = 0
    for number, line in written:
        if line.lstrip().startswith(("{", "[")) or len(line) > MAX_DOCUMENT_CHARACTERS:
            break
        yield _read(line, number)
    else:
        yield from () if number else ["it is empty"]
        return
    first = number, line
    second = list(islice(written, len(line) <= MAX_DOCUMENT_CHARACTERS))
    if second and _is_laid_out(line, second[0][1]):
        blank = "\n" * (second[0][0] - number - 1)
        text = line + blank + second[0][1] + file.read(MAX_DOCUMENT_CHARACTERS)
        for document in _BETWEEN_DOCUMENTS.split(text) if len(text) <= MAX_DOCUMENT_CHARACTERS else [text]:
            yield _read(document, number)
            number += document.count("\n")
    else:
        for number, line in chain([first], second, written):
            yield _read(line, number)
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                return


def _is_laid_out(first: str, second: str) -> bool:
    return first.rstrip().endswith(("{", "[", ",")) and not re.match(r'\s*{\s*"resourceSpans"', second)


def _read(text: str, line: int) -> Batch | str:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        return (
            f"line {line}: a document has at most {MAX_DOCUMENT_CHARACTERS >> 20} MiB; save one on each line"
        )
    try:
        return spans_in_json(text, must_have_spans=True)
    except InvalidInputError as error:
        why = str(error)
    if (at := _AT_A_BYTE.search(why)) and (down := text.encode().count(b"\n", 0, int(at[1]))):
        line, why = line + down, why[: at.start()]
    return f"line {line}: {why}"
