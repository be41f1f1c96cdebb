"""The share of lines that masking changes in real source code, shell scripts and prose with no secrets.

The text is what this machine has installed. The rules were tuned on `_tuned_on` and on half of the packages
in `_shared`. The other half is held out: do not read its changed lines, or it stops being a fair test.
"""

import gzip
import re
import shutil
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from arcaeon_instrument._internal.masking import BUILT_IN, Masker

PROJECT = Path(__file__).parent.parent
# Test data holds made-up secrets, which masking is right to change.
_TEST_FOLDERS = {"test", "tests", "testing", "idle_test", "SelfTest", "__pycache__", "site-packages"}


def _tuned_on() -> Iterator[tuple[str, Path, tuple[str, ...]]]:
    """Yield each kind of text, with a folder of packages and the files to take from them."""
    paths = sysconfig.get_paths()
    yield "Python", Path(paths["stdlib"]), ("*.py",)
    yield "Python", Path(paths["purelib"]), ("*.py", "*.pyi")
    yield "Perl and C", Path("/usr/share/perl5"), ("*.pm",)
    yield "Perl and C", Path("/usr/include"), ("*.h",)
    yield "prose", Path("/usr/share/doc"), ("README*", "*.md", "*.txt", "*.rst", "NEWS*")
    yield "prose", Path(paths["purelib"]), ("METADATA",)
    yield "shell", Path("/usr/share/bash-completion/completions"), ("*",)
    yield "shell", Path("/usr/bin"), ("*",)
    yield "shell", Path("/usr/lib/git-core"), ("*",)
    if npm := shutil.which("npm"):
        yield "JavaScript", Path(npm).resolve().parent.parent / "node_modules", ("*.js", "package.json")
    yield "Python", Path("/usr/lib/python3/dist-packages"), ("*.py",)
    yield "Perl", Path("/usr/share/perl"), ("*.pm", "*.pl")
    yield "prose", Path("/usr/share/perl"), ("*.pod",)
    yield "prose", Path("/usr/share/vim"), ("*.txt",)
    yield "Vim script", Path("/usr/share/vim"), ("*.vim",)
    yield "shell", Path("/usr/sbin"), ("*",)
    yield "shell", Path("/var/lib/dpkg/info"), ("*inst", "*rm", "*.config")


def _shared() -> Iterator[tuple[str, Path, tuple[str, ...]]]:
    for frameworks in PROJECT.glob("build/frameworks/main/lib/*/site-packages"):  # `make test-all` makes it.
        yield "Python", frameworks, ("*.py",)
        yield "prose", frameworks, ("METADATA",)
    for section in (1, 5, 7, 8):
        yield "manual pages", Path(f"/usr/share/man/man{section}"), ("*.gz",)
    for cmake in Path("/usr/share").glob("cmake-*"):
        yield "CMake", cmake / "Modules", ("*.cmake",)


def texts(*, held_out: bool) -> Iterator[tuple[str, Path, str]]:
    environments = [Path(sysconfig.get_paths()["purelib"]), *PROJECT.glob(".venv/lib/*/site-packages")]
    installed = {package.name for environment in environments for package in environment.iterdir()}
    shared = list(_shared())
    for source in shared if held_out else [*_tuned_on(), *shared]:
        kind, root, globs = source
        for package in sorted(root.iterdir()) if root.is_dir() else ():
            # Related packages, such as `git-add.1` and `git-log.1`, fall into the same half.
            is_held_out = zlib.crc32(re.split(r"[-_.]", package.name.lower())[0].encode()) % 2 == 1
            is_elsewhere = source in shared and (is_held_out != held_out or package.name in installed)
            if package.is_symlink() or is_elsewhere:
                continue
            for path in sorted(package.rglob("*")) if package.is_dir() else [package]:
                is_wanted = path.is_file() and not path.is_symlink() and any(map(path.match, globs))
                if is_wanted and _TEST_FOLDERS.isdisjoint(path.relative_to(root).parts):
                    text = _text_of(path)
                    if text and (
                        root.name not in ("bin", "sbin", "git-core") or "sh" in text.partition("\n")[0][:30]
                    ):
                        yield kind, path, text


def _text_of(path: Path) -> str:
    if path.stat().st_size > 1 << 20:
        return ""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return "" if b"\0" in data else data.decode(errors="replace")


def changed_lines(text: str) -> list[str]:
    """Return the lines of a text that are not in its masked copy."""
    kept = Masker(BUILT_IN).text(text)
    if kept == text:
        return []
    kept_lines = set(kept.split("\n"))
    return [line for line in text.split("\n") if line not in kept_lines]
