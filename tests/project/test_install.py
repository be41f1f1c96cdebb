"""The package as users get it: in an environment of its own, away from the checkout."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import PROJECT

pytestmark = pytest.mark.extended


def run(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def demo_after_installing(folder, requirement):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/python", "-m", "pip", "install", "--quiet", requirement)
    return run(folder / "venv/bin/arcaeon-instrument", "demo", "--folder", folder / "demo")


def test_the_demo_runs_from_a_wheel_with_no_extras(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, PROJECT)
    (wheel,) = tmp_path.glob("*.whl")
    printed = demo_after_installing(tmp_path, wheel)
    assert "plain tool loop" in printed and "billing: verified" in printed and "BROKEN at line" in printed


def test_the_demo_runs_from_a_git_url(tmp_path):
    source = tmp_path / "source"
    for name in run(
        "git", "-C", PROJECT, "ls-files", "--cached", "--others", "--exclude-standard"
    ).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        if (PROJECT / name).exists():
            shutil.copy(PROJECT / name, source / name)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        run(*git, *command)
    printed = demo_after_installing(tmp_path, f"arcaeon-instrument[demo] @ git+file://localhost{source}")
    assert "on LangChain's create_agent" in printed and "billing: verified" in printed


def resolved(*options, requirements=""):
    """Return the versions that uv picks for the package with every extra that is meant for users."""
    extras = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    Path("more.txt").write_text(requirements)
    command = [sys.executable, "-m", "uv", "pip", "compile", PROJECT / "pyproject.toml", "more.txt"]
    command += [f"--extra={extra}" for extra in extras if extra != "dev"]
    return dict(line.split("==") for line in run(*command, "--no-header", "--no-annotate", *options).split())


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14", "3.15"])
@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
@pytest.mark.parametrize("libc", ["manylinux_2_28", "unknown-linux-musl"])
def test_every_dependency_has_a_wheel(python, processor, libc):
    target = [f"--python-version={python}", f"--python-platform={processor}-{libc}"]
    assert "hyperscan" in resolved("--only-binary=:all:", *target)


def test_no_extra_conflicts_with_the_mcp_adapters_of_langchain():
    assert "mcp" in resolved(requirements="langchain-mcp-adapters>=0.3.2")
