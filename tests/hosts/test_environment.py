"""The tests that need real servers, tracers and ORMs, which have an environment of their own."""

import os
import subprocess

import pytest
from helpers import PROJECT

pytestmark = pytest.mark.extended

PYTHON = PROJECT / "build" / "frameworks" / "hosts" / "bin" / "python"
FILES = sorted(PROJECT.glob("tests/hosts/environment/test_*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_beside_real_hosts(path, tmp_path):
    command = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--basetemp", tmp_path / "inner", path]
    # The options of this run, such as `-m extended`, are not meant for that one.
    variables = os.environ | {"PYTEST_ADDOPTS": "", "FAIL_ON_SKIP": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
