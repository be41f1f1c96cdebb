"""The share of lines that masking changes in real source code, shell scripts and prose with no secrets.

The text is what this machine has installed. The rules were tuned on `_tuned_on`. The packages of `_held_out`
are a fair test only until a rule is changed because of them, so list new ones before you give a new estimate.
"""

import gzip
import shutil
import sysconfig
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
    for packages in PROJECT.glob(".venv/lib/*/site-packages"):
        yield "Python", packages, ("*.py", "*.pyi")
        yield "prose", packages, ("METADATA",)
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
    yield from _frameworks("main")
    for section in (1, 5, 7, 8):
        yield "manual pages", Path(f"/usr/share/man/man{section}"), ("*.gz",)
    for cmake in Path("/usr/share").glob("cmake-*"):
        yield "CMake", cmake / "Modules", ("*.cmake",)
    yield from _frameworks("hosts")
    yield from _frameworks("older")
    for section in (2, 3, 4):
        yield "manual pages", Path(f"/usr/share/man/man{section}"), ("*.gz",)
    for cmake in Path("/usr/share").glob("cmake-*"):
        yield "prose", cmake / "Help", ("*.rst",)
    yield "Tcl", Path("/usr/share/tcltk"), ("*.tcl",)
    yield "SQL", Path("/usr/share/postgresql"), ("*.sql",)
    packages = PROJECT / "build/tuned-packages"  # `masking_tuned.txt` says how to make it.
    yield "Python", packages, ("*.py",)
    yield "prose", packages, ("METADATA",)


def _held_out() -> Iterator[tuple[str, Path, tuple[str, ...]]]:
    packages = PROJECT / "build/held-out-packages"  # `masking_held_out.txt` says how to make it.
    yield "Python", packages, ("*.py",)
    yield "prose", packages, ("METADATA",)


def _frameworks(name: str) -> Iterator[tuple[str, Path, tuple[str, ...]]]:
    for packages in PROJECT.glob(f"build/frameworks/{name}/lib/*/site-packages"):  # `make test-all` makes it.
        yield "Python", packages, ("*.py",)
        yield "prose", packages, ("METADATA",)


def texts(*, held_out: bool) -> Iterator[tuple[str, Path, str]]:
    """Yield each file with its kind and text. A package that is installed twice counts where it is first."""
    tuned, seen = list(_tuned_on()), set()
    for source in [*tuned, *_held_out()]:
        kind, root, globs = source
        for package in sorted(root.iterdir()) if root.is_dir() else ():
            name = kind, package.name.partition("-")[0] if package.suffix == ".dist-info" else package.name
            is_a_repeat = name in seen and root.name.endswith("-packages")
            seen.add(name)
            if package.is_symlink() or is_a_repeat or (source in tuned) == held_out:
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
